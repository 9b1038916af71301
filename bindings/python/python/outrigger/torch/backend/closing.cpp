// How a group ends.
//
// A peer may make its side of a call in flight at any time within the timeout, so the call is kept
// for that long. Whoever closes the group waits for it, with two exceptions. A transfer's peer may
// first need this rank in another group, and an exception should be reported at once. There the
// group *finishes* in the background, and the process's last group or its exit waits for it.
#include <thread>

#include "call.h"
#include "process.h"
#include "threads.h"
#include "timeouts.h"

namespace outrigger {
namespace {

constexpr auto NEVER = Clock::time_point::max();

}  // namespace

void Group::abort(const char* reason) {
    if (is_inherited()) return;
    fail(reason);
    // The callbacks have only errors to hear of, and may be what the script wants to be rid of.
    if (begin_closing()) release();
}

void Group::close(bool is_failing) {
    if (is_inherited()) return;
    auto still_open = begin_closing();
    if (!still_open) return;
    try {
        if (is_failing || is_finalizing()) {
            if (!drain(Clock::now() + GRACE)) return finish_in_background();
        } else if (*still_open == 0) {
            for (auto& group : all()) group->finish();
        } else {
            settle(NEVER);
            drain({});
            await_calls(NEVER, FIRST_TRANSFER);
            if (!drain(Clock::now() + GRACE)) return finish_in_background();
        }
    } catch (const std::exception&) {
        fail("it was interrupted with calls in flight");
        release();
        throw;
    }
    release();
}

// Returns whether all whose numbers come `before` have ended.
bool Group::await_calls(Deadline deadline, uint64_t before) {
    while (auto call = running_before(before)) {
        if (call->advance(std::min(deadline, Clock::now() + INTERRUPT_POLL))) continue;
        if (Clock::now() >= deadline) return false;
        check_interrupt();
    }
    return true;
}

// Waits for the callbacks, which may start more calls. Returns false if `deadline` comes first.
bool Group::settle(Deadline deadline) {
    auto timed_out = Clock::now() + timeout();
    while (!is_draining_ && !order::is_settled(*sequence) && !order::is_in_callback() &&
           !threads::are_stopped() && Clock::now() < timed_out) {
        if (Clock::now() >= deadline) return false;
        std::this_thread::sleep_for(CALLBACK_POLL);
        check_interrupt();
    }
    return true;
}

// Tells the peers that no more calls will come. Returns whether all have ended by `deadline`.
bool Group::drain(Deadline deadline) {
    if (!settle(deadline)) return false;
    is_draining_ = true;
    while (true) {
        std::shared_lock lock(comm_mutex_);
        int limit = Clock::now() < deadline ? INTERRUPT_POLL.count() : 0;
        if (is_closed_ || outrigger_comm_drain(comm_, limit) != OUTRIGGER_IN_PROGRESS) return true;
        lock.unlock();
        if (limit == 0) return false;
        check_interrupt();
    }
}

// Several threads may be here at once.
void Group::finish() {
    drain(NEVER);
    release();
}

void Group::finish_in_background() {
    std::thread([self = shared_from_this()] {
        self->drain(NEVER);
        // It completes futures, which only those threads may do while the interpreter can end.
        threads::post([self] { self->release(); });
    }).detach();
}

// Lets go of the communicator, whose calls have ended, and tells their works and futures.
void Group::release() {
    is_draining_ = true;
    // By then nobody is left to tell, and a callback could not run.
    if (!is_finalizing()) {
        loopback.cancel();
        while (auto call = running_before(UINT64_MAX)) call->advance(Clock::now() + INTERRUPT_POLL);
    }
    std::call_once(is_released_, [&] {
        is_closed_ = true;
        // Waits for the threads that were using it.
        std::unique_lock(comm_mutex_).unlock();
        outrigger_comm_destroy(comm_);
    });
}

void Group::settle_all(bool is_failing) {
    for (auto& group : all()) {
        if (is_failing && !group->await_calls({}))
            group->fail("it ended with an exception and calls in flight");
        group->settle(NEVER);
    }
}

void Group::close_idle() {
    // All say so before any waits, since their peers may close them in another order.
    for (auto& group : all())
        if (group->drain({})) group->release();
}

void Group::close_all(bool is_failing) {
    auto deadline = is_failing ? Clock::now() + GRACE : NEVER;
    for (auto& group : all()) {
        if (!group->drain(deadline)) group->fail("it exited with an error and calls in flight");
        group->release();
    }
}

void Group::close_before_worker_exit() {
    // The worker may have failed, so it waits only for the groups that it has destroyed.
    for (auto& group : all())
        if (!group->is_closing_ && group->await_calls({})) group->close(false);
    for (auto& group : all())
        if (group->is_closing_) group->finish();
}

}  // namespace outrigger
