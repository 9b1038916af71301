// One rank's membership of a process group. Its calls share it, and may outlive the backend.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "failure.h"
#include "loopback.h"
#include "order.h"
#include "recorder.h"

namespace outrigger {

class Call;

using Milliseconds = std::chrono::milliseconds;

class Group {
public:
    // It takes over `comm`. `ranks` are the members' global ranks. `set_timeout` comes next.
    static std::shared_ptr<Group> make(outrigger_comm_t* comm, std::vector<int64_t> ranks);

    const int rank, size;
    const std::vector<int64_t> ranks;
    // The step between those, or -1 if they have none.
    const int stride;
    const std::shared_ptr<order::Sequence> sequence = std::make_shared<order::Sequence>();
    Recorder recorder;
    Loopback loopback;

    // PyTorch names a group after making it. Only the first name counts, and it comes before any
    // call.
    void set_name(const std::string& name, const std::string& description);
    const std::string& name() const { return name_; }
    const std::string& description() const { return description_; }

    // Whether this is a forked child, which must touch none of the group's locks.
    bool is_inherited() const;
    void check_process() const;
    void check_open() const;

    // Calls `function` with the communicator, which stays meanwhile.
    template <typename Function>
    auto use(Function function) const {
        check_open();
        std::shared_lock lock(comm_mutex_);
        check_open();
        return function(comm_);
    }

    std::exception_ptr explain(const Cause& cause) const;

    Milliseconds timeout() const { return timeout_; }
    void set_timeout(Milliseconds timeout);
    // The library's timeout alone, for a call that has its own.
    void apply_timeout(Milliseconds timeout) const;

    // How many collectives have started.
    uint64_t collectives() const { return collectives_; }
    // A collective's number counts from 1. A transfer's only tells it from the others.
    uint64_t next_number(bool is_transfer);
    // The calls that are running.
    void enter(uint64_t number, std::shared_ptr<Call> call);
    void leave(uint64_t number);
    std::shared_ptr<Call> running_before(uint64_t number) const;

    // Fails the group on every rank, and leaves it.
    void abort(const char* reason);
    // Waits for the calls in flight, and for those that callbacks have yet to start. Then it
    // leaves. A script that is failing aborts them instead, since its peers may never meet them.
    void close(bool is_failing);

    // For the interpreter's exit. The first comes while callbacks can still run, and the second
    // last.
    static void settle_all(bool is_failing);
    static void close_all();
    // For an exit that must not wait. It closes the groups that have no call in flight.
    static void close_idle();

private:
    Group(outrigger_comm_t* comm, std::vector<int64_t> ranks);
    void fail(const char* reason) const;
    bool await_calls(std::chrono::steady_clock::time_point deadline);
    void settle(bool is_failing);
    void release();

    const unsigned generation_;
    outrigger_comm_t* const comm_;
    mutable std::shared_mutex comm_mutex_;
    std::atomic<bool> is_closing_ = false, is_closed_ = false;
    std::atomic<Milliseconds> timeout_ = Milliseconds(0);
    std::once_flag is_named_;
    std::string name_, description_;
    std::atomic<uint64_t> collectives_ = 0, transfers_ = 0;
    mutable std::mutex running_mutex_;
    std::map<uint64_t, std::shared_ptr<Call>> running_;
};

// How messages name a group.
std::string title_of(const std::string& name, const std::string& description);

}  // namespace outrigger
