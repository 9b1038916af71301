// One of PyTorch's calls, from when it is made until it has ended.
//
// Whichever thread first finds that its steps have ended makes the copies back and completes its
// futures. That is a thread that waits, so that the end needs no other thread. If none may come,
// the call is *watched*, and the library's notification brings a background thread.
#pragma once

#include <condition_variable>
#include <optional>

#include "group.h"
#include "plan.h"
#include "profiler.h"

namespace outrigger {

using Clock = std::chrono::steady_clock;

class Call final : public order::Ordered, public std::enable_shared_from_this<Call> {
public:
    explicit Call(std::shared_ptr<Group> group) : group(std::move(group)) {}

    // These are filled in before it is submitted.
    const std::shared_ptr<Group> group;
    Plan plan;
    c10::SmallVector<Tensor, 1> results;
    Signature signature;
    std::unique_ptr<ProfilerEvent> event;
    // In place of the group's.
    std::optional<Milliseconds> timeout;
    bool is_transfer = false;
    // The rank that a receive has its data from.
    int source = -1;

    // A caller that `will_wait` does so here, which spares the progress thread a waking.
    // It throws if the library refuses the call.
    void submit(bool will_wait);
    // Ends a call that does not go to the library.
    void complete(std::exception_ptr error);

    // Does the call's work until `deadline`, and returns whether it has ended.
    bool advance(Clock::time_point deadline);
    bool poll();
    // Throws for Ctrl-C or when `limit` has passed, and the call then goes on.
    void wait(std::optional<Milliseconds> limit);
    // Then waits for the callbacks on its futures.
    void wait_for_followers();
    // Sees to it that the call ends though nobody waits.
    void watch();
    // Runs `follower` once it has ended, which may be now.
    void follow(std::function<void()> follower);

    bool has_ended() const { return stage_ >= Stage::Ended; }
    // Null while it runs, and if it has succeeded.
    std::exception_ptr error() const { return has_ended() ? error_ : nullptr; }
    uint64_t number() const { return stage_ == Stage::Held ? 0 : number_; }

private:
    enum class Stage { Held, Running, Ended, Followed };

    void start(bool is_late) override;
    void resume() override;
    void start_steps(std::chrono::microseconds limit);
    void set_stage(Stage stage);
    bool drive(Clock::time_point deadline);
    bool release_or_arm(bool must_release);
    static void post_notification(std::shared_ptr<Call> call);
    void clean_up();
    void end();
    [[noreturn]] void time_out(Milliseconds waited) const;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<Stage> stage_ = Stage::Held;
    // Whether a thread has claimed the work, and with it the last group of fields.
    bool is_driven_ = false;
    bool is_watched_ = false;
    // Whether a notification is to come.
    bool is_armed_ = false;
    std::vector<std::function<void()>> followers_;
    // The threads that have waited long for a transfer. Its timeout runs only while there are any.
    std::atomic<int> patient_waiters_ = 0;

    uint64_t number_ = 0;
    Recorder::Entry entry_;
    c10::SmallVector<outrigger_request_t*, 1> requests_;
    size_t ended_requests_ = 0;
    bool is_barrier_ = false, is_entered_ = false, is_timed_ = false, is_refused_ = false;
    std::exception_ptr error_;
};

}  // namespace outrigger
