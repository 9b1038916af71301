#include "call.h"

#include <c10/util/ScopeExit.h>

#include "process.h"
#include "threads.h"

namespace outrigger {

using std::chrono::microseconds;

void Call::submit(bool will_wait) {
    is_barrier_ = !plan.steps.empty() && plan.steps[0].collective == OUTRIGGER_BARRIER;
    // Copies must be made, and a timeout restored, even if the caller only polls the tensor.
    is_watched_ = !will_wait && (!plan.copies.empty() || timeout || event);
    if (is_transfer || order::is_free()) {
        start_steps(will_wait ? INTERRUPT_POLL : microseconds(0));
        // A small call has mostly ended by now, and no other thread has seen it.
        if (!is_entered_) {
            stage_.store(Stage::Followed, std::memory_order_relaxed);
            clean_up();
        } else {
            set_stage(Stage::Running);
            resume();
        }
    } else {
        order::submit(group->sequence, shared_from_this());
    }
    // Here, or Python would run the script's signal handlers between this and the wait.
    if (will_wait) wait({});
    park_if_finalizing();
    if (has_ended() && is_refused_) std::rethrow_exception(error_);
}

void Call::complete(std::exception_ptr error) {
    error_ = std::move(error);
    end();
}

void Call::start(bool is_late) {
    if (is_late && !plan.steps.empty()) {
        error_ =
            std::make_exception_ptr(Failure(c10::str("a future's callback started a collective on ",
                                                     title_of(group->name(), group->description()),
                                                     " after later ones, so other ranks may have "
                                                     "another order. Wait for the callback before "
                                                     "the group's next collective")));
        plan.steps.assign(1, {OUTRIGGER_ALLREDUCE});
    }
    start_steps(microseconds(0));
    set_stage(Stage::Running);
}

// It stops at the first step that fails.
void Call::start_steps(microseconds limit) {
    number_ = group->next_number(is_transfer);
    if (signature.name && !is_transfer)
        entry_ = group->recorder.record(signature, number_, timeout.value_or(group->timeout()));
    if (timeout) group->apply_timeout(*timeout);
    try {
        for (const Step& step : plan.steps) {
            outrigger_args_t arguments = step.arguments();
            outrigger_request_t* request;
            outrigger_status_t status = group->use([&](outrigger_comm_t* comm) {
                return outrigger_run_for(comm, &arguments, requests_.empty() ? limit.count() : 0,
                                         &request);
            });
            if (request) requests_.push_back(request);
            if (request && is_transfer) outrigger_request_set_timed(request, false);
            if (status >= OUTRIGGER_OK) continue;
            is_refused_ = status == OUTRIGGER_ERR_INVALID_ARGUMENT;
            std::rethrow_exception(group->explain(Cause::last(status)));
        }
    } catch (const c10::Error&) {
        if (!error_) error_ = std::current_exception();
    }
    is_entered_ = !requests_.empty() || !plan.copies.empty() || is_barrier_;
    if (is_entered_) group->enter(number_, shared_from_this());
}

void Call::resume() {
    std::unique_lock lock(mutex_);
    bool is_due = is_watched_ || (!is_driven_ && requests_.empty());
    lock.unlock();
    if (is_due) poll();
}

void Call::set_stage(Stage stage) {
    std::lock_guard lock(mutex_);
    stage_.store(stage, std::memory_order_release);
    changed_.notify_all();
}

bool Call::poll() {
    return has_ended() || (group->check_process(), advance({}));
}

bool Call::advance(Clock::time_point deadline) {
    while (true) {
        std::unique_lock lock(mutex_);
        auto is_free = [&] { return has_ended() || (stage_ == Stage::Running && !is_driven_); };
        if (!is_free() &&
            (deadline == Clock::time_point() || !changed_.wait_until(lock, deadline, is_free)))
            return false;
        if (has_ended()) return true;
        is_driven_ = true;
        lock.unlock();

        while (!drive(deadline)) {
            if (!release_or_arm(false)) return false;
            auto notify = [](void* context) {
                std::unique_ptr<std::shared_ptr<Call>> call(
                    static_cast<std::shared_ptr<Call>*>(context));
                post_notification(std::move(*call));
            };
            outrigger_request_notify(requests_[ended_requests_], notify,
                                     new std::shared_ptr(shared_from_this()));
        }
        // A barrier stays on the host, and so may overtake the offloaded calls that it must follow.
        std::shared_ptr<Call> earlier = is_barrier_ ? group->running_before(number_) : nullptr;
        if (!earlier) break;
        if (release_or_arm(true))
            earlier->follow([self = shared_from_this()] { post_notification(self); });
        if (!earlier->advance(deadline)) return false;
    }
    park_if_finalizing();
    end();
    return true;
}

// Returns whether all the requests have ended.
bool Call::drive(Clock::time_point deadline) {
    for (; ended_requests_ < requests_.size(); ended_requests_++) {
        outrigger_request_t* request = requests_[ended_requests_];
        if (bool is_wanted = patient_waiters_ > 0; is_wanted != is_timed_)
            outrigger_request_set_timed(request, is_timed_ = is_wanted);
        int64_t left = std::chrono::ceil<microseconds>(deadline - Clock::now()).count();
        outrigger_status_t status =
            outrigger_request_wait_for_us(request, std::max<int64_t>(left, 0));
        if (status == OUTRIGGER_IN_PROGRESS) return false;
        if (status != OUTRIGGER_OK && !error_) error_ = group->explain(Cause::last(status));
        if (is_transfer && source < 0) source = outrigger_request_source(request);
    }
    return true;
}

// Returns whether the driver must ask for a notification. It keeps its claim for that, unless it
// `must_release`. One lock covers both, or a watcher that found the call driven would go unheard.
bool Call::release_or_arm(bool must_release) {
    std::lock_guard lock(mutex_);
    bool must_arm = is_watched_ && !std::exchange(is_armed_, true);
    is_driven_ = must_arm && !must_release;
    changed_.notify_all();
    return must_arm;
}

void Call::post_notification(std::shared_ptr<Call> call) {
    threads::post([call = std::move(call)] {
        std::unique_lock lock(call->mutex_);
        call->is_armed_ = false;
        lock.unlock();
        call->poll();
    });
}

void Call::clean_up() {
    for (outrigger_request_t* request : requests_) outrigger_request_destroy(request);
    try {
        // Autograd was told of the writes when the call was made.
        for (auto& [target, copied] : plan.copies)
            if (PlainOperators plain; !error_) target.copy_(copied);
    } catch (const std::exception&) {
        error_ = std::current_exception();
    }
    plan.copies.clear();
    plan.storages.clear();
    if (timeout) group->apply_timeout(group->timeout());
    if (event) event->end();
    group->recorder.retire(entry_, !error_);
    if (is_entered_) group->leave(number_);
}

void Call::end() {
    clean_up();
    std::unique_lock lock(mutex_);
    auto followers = std::exchange(followers_, {});
    stage_.store(followers.empty() ? Stage::Followed : Stage::Ended, std::memory_order_release);
    changed_.notify_all();
    lock.unlock();
    if (followers.empty()) return;
    auto finish = c10::make_scope_exit([&] { set_stage(Stage::Followed); });
    for (auto& follower : followers) follower();
}

void Call::wait(std::optional<Milliseconds> limit) {
    if (has_ended()) return;
    group->check_process();
    if (stage_ == Stage::Held) threads::yield_turn();
    Clock::time_point started = Clock::now();
    auto advance_a_while = [&] {
        Clock::time_point soon = Clock::now() + INTERRUPT_POLL;
        return advance(limit ? std::min(soon, started + *limit) : soon);
    };
    if (advance_a_while()) return park_if_finalizing();

    // A timed transfer also ends when its peer leaves. A longer limit outranks the group's timeout.
    bool is_patient = is_transfer && (!limit || *limit <= group->timeout()), has_stack = false;
    patient_waiters_ += is_patient;
    auto leave = c10::make_scope_exit([&] {
        patient_waiters_ -= is_patient;
        watch();
    });
    do {
        park_if_finalizing();
        // The library times the calls that it has.
        auto waited = std::chrono::floor<Milliseconds>(Clock::now() - started);
        if (limit ? waited >= *limit : stage_ == Stage::Held && waited >= group->timeout())
            time_out(limit.value_or(group->timeout()));
        if (stage_ != Stage::Held && !std::exchange(has_stack, true)) Recorder::add_stack(entry_);
        check_interrupt();
    } while (!advance_a_while());
    park_if_finalizing();
}

void Call::time_out(Milliseconds waited) const {
    const char* state = stage_ != Stage::Held ? "is still running"
                        : is_transfer ? "this rank has not posted its other side"
                                      : "comes after a future's callback that has not returned";
    throw Failure(c10::str("a wait on ", title_of(group->name(), group->description()),
                           " timed out: the call has not ended after ", waited.count() / 1e3,
                           " s, and ", state));
}

void Call::wait_for_followers() {
    // A callback may be one of them, or come before them.
    while (stage_ != Stage::Followed && !order::is_in_callback() && !group->is_inherited()) {
        std::unique_lock lock(mutex_);
        if (changed_.wait_for(lock, INTERRUPT_POLL, [&] { return stage_ == Stage::Followed; }))
            break;
        lock.unlock();
        check_interrupt();
    }
}

void Call::watch() {
    if (has_ended() || group->is_inherited()) return;
    std::unique_lock lock(mutex_);
    is_watched_ = true;
    lock.unlock();
    poll();
}

void Call::follow(std::function<void()> follower) {
    if (!has_ended()) group->check_process();
    std::unique_lock lock(mutex_);
    if (has_ended()) {
        lock.unlock();
        return follower();
    }
    followers_.push_back(std::move(follower));
    lock.unlock();
    // Without the background threads, nobody else would end it.
    if (threads::are_stopped() && !is_transfer) wait({});
    watch();
}

}  // namespace outrigger
