// One rank's membership of a process group. Its calls share it, and may outlive the backend.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "failure.h"
#include "loopback.h"
#include "order.h"
#include "recorder.h"

namespace outrigger {

class Call;

using Milliseconds = std::chrono::milliseconds;

class Group : public std::enable_shared_from_this<Group> {
public:
    // It takes over `comm`. `ranks` are the members' global ranks. `set_timeout` comes next.
    static std::shared_ptr<Group> make(outrigger_comm_t* comm, std::vector<int64_t> ranks);
    ~Group();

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
    // leaves. Where that wait could hold up the peers or an error's report, it ends in the
    // background.
    void close(bool is_failing);

    // The steps of the interpreter's exit. Callbacks can still run during the first.
    static void settle_all(bool is_failing);
    static void close_idle();
    static void close_all(bool is_failing);
    // For a forked worker, which ends without those.
    static void close_before_worker_exit();

private:
    // Transfers are numbered from here, so that every collective comes before them.
    static constexpr uint64_t FIRST_TRANSFER = uint64_t{1} << 63;
    using Deadline = std::chrono::steady_clock::time_point;

    Group(outrigger_comm_t* comm, std::vector<int64_t> ranks);
    // In the order in which they were made, which is the same on every rank.
    static std::vector<std::shared_ptr<Group>> all();
    // Returns how many groups are still open, unless this one was closing already.
    std::optional<size_t> begin_closing();
    void fail(const char* reason) const;
    bool await_calls(Deadline deadline, uint64_t before = UINT64_MAX);
    bool settle(Deadline deadline);
    bool drain(Deadline deadline);
    void finish();
    void finish_in_background();
    void release();

    const unsigned generation_;
    // Its key among the process's groups.
    uint64_t number_ = 0;
    outrigger_comm_t* const comm_;
    mutable std::shared_mutex comm_mutex_;
    // In this order: it was told to close, it takes no more calls, and its communicator is gone.
    std::atomic<bool> is_closing_ = false, is_draining_ = false, is_closed_ = false;
    std::atomic<Milliseconds> timeout_ = Milliseconds(0);
    std::once_flag is_named_, is_released_;
    std::string name_, description_;
    std::atomic<uint64_t> collectives_ = 0, transfers_ = 0;
    mutable std::mutex running_mutex_;
    std::map<uint64_t, std::shared_ptr<Call>> running_;
};

// How messages name a group.
std::string title_of(const std::string& name, const std::string& description);

}  // namespace outrigger
