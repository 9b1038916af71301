#include "group.h"

#include <pthread.h>

#include <thread>

#include "call.h"
#include "process.h"
#include "threads.h"

namespace outrigger {
namespace {

// Transfers are numbered from here, so that every collective comes before them.
constexpr uint64_t FIRST_TRANSFER = uint64_t{1} << 63;
// How often a group that is closing looks for callbacks that have yet to return.
constexpr std::chrono::milliseconds CALLBACK_POLL{1};
// What the calls in flight get when a group is destroyed during an exception. The script may be
// about to end of it, or may have expected it.
constexpr std::chrono::seconds EXCEPTION_GRACE{2};

struct Registry {
    std::mutex mutex;
    // In the order in which they were made, which is the same on every rank.
    std::vector<std::weak_ptr<Group>> groups;

    std::vector<std::shared_ptr<Group>> living() {
        std::lock_guard lock(mutex);
        std::vector<std::shared_ptr<Group>> result;
        for (auto& group : groups)
            if (auto strong = group.lock()) result.push_back(std::move(strong));
        return result;
    }
};

Registry* registry = [] {
    pthread_atfork(nullptr, nullptr, [] { registry = new Registry; });
    return new Registry;
}();

int stride_of(const std::vector<int64_t>& ranks) {
    for (size_t index = 2; index < ranks.size(); index++)
        if (ranks[index] - ranks[index - 1] != ranks[1] - ranks[0]) return -1;
    return ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
}

}  // namespace

std::string title_of(const std::string& name, const std::string& description) {
    bool is_described = !description.empty() && description != "undefined";
    return c10::str(name.empty() ? "the process group" : "process group ", name,
                    is_described ? " (" + description + ")" : "");
}

Group::Group(outrigger_comm_t* comm, std::vector<int64_t> ranks)
    : rank(outrigger_comm_rank(comm)),
      size(outrigger_comm_size(comm)),
      ranks(std::move(ranks)),
      stride(stride_of(this->ranks)),
      generation_(generation()),
      comm_(comm) {}

std::shared_ptr<Group> Group::make(outrigger_comm_t* comm, std::vector<int64_t> ranks) {
    std::shared_ptr<Group> group(new Group(comm, std::move(ranks)));
    std::lock_guard lock(registry->mutex);
    std::erase_if(registry->groups, [](auto& other) { return other.expired(); });
    registry->groups.push_back(group);
    return group;
}

void Group::set_name(const std::string& name, const std::string& description) {
    std::call_once(is_named_, [&] {
        name_ = name;
        description_ = description;
        recorder.start(name, description, ranks);
    });
}

bool Group::is_inherited() const {
    return generation_ != generation();
}

void Group::check_process() const {
    if (is_inherited()) throw Failure("a forked child cannot use its parent's process group");
}

void Group::check_open() const {
    check_process();
    if (is_closed_) throw Failure(title_of(name_, description_) + " was destroyed");
}

std::exception_ptr Group::explain(const Cause& cause) const {
    auto host = [&](int member) {
        std::shared_lock lock(comm_mutex_);
        return std::string(is_closed_ ? "" : outrigger_comm_host(comm_, member));
    };
    return outrigger::explain(cause, {title_of(name_, description_), ranks, host});
}

void Group::set_timeout(Milliseconds timeout) {
    check_open();
    timeout_ = timeout;
    apply_timeout(timeout);
}

void Group::apply_timeout(Milliseconds timeout) const {
    std::shared_lock lock(comm_mutex_);
    if (!is_closed_) outrigger_comm_set_timeout(comm_, timeout.count());
}

uint64_t Group::next_number(bool is_transfer) {
    return is_transfer ? FIRST_TRANSFER + transfers_++ : ++collectives_;
}

void Group::enter(uint64_t number, std::shared_ptr<Call> call) {
    std::lock_guard lock(running_mutex_);
    running_.emplace(number, std::move(call));
}

void Group::leave(uint64_t number) {
    // Declared first, so that the call goes after the lock.
    decltype(running_)::node_type entry;
    std::lock_guard lock(running_mutex_);
    entry = running_.extract(number);
}

std::shared_ptr<Call> Group::running_before(uint64_t number) const {
    std::lock_guard lock(running_mutex_);
    return !running_.empty() && running_.begin()->first < number ? running_.begin()->second
                                                                 : nullptr;
}

void Group::fail(const char* reason) const {
    std::shared_lock lock(comm_mutex_);
    if (!is_closed_) outrigger_comm_abort(comm_, reason);
}

void Group::abort(const char* reason) {
    if (is_inherited()) return;
    fail(reason);
    // The callbacks have only errors to hear of, and may be what the script wants to be rid of.
    if (!is_closing_.exchange(true)) release();
}

void Group::close(bool is_failing) {
    if (is_inherited() || is_closing_.exchange(true)) return;
    try {
        if (is_failing) await_calls(Clock::now() + EXCEPTION_GRACE);
        settle(is_failing);
        auto once = [](outrigger_comm_t* comm) {
            return outrigger_comm_drain(comm, INTERRUPT_POLL.count());
        };
        while (use(once) == OUTRIGGER_IN_PROGRESS) check_interrupt();
    } catch (const std::exception&) {
        fail("it was interrupted with calls in flight");
        release();
        throw;
    }
    release();
}

// Returns whether all have ended.
bool Group::await_calls(Clock::time_point deadline) {
    while (auto call = running_before(UINT64_MAX)) {
        if (call->advance(std::min(deadline, Clock::now() + INTERRUPT_POLL))) continue;
        if (Clock::now() >= deadline) return false;
        check_interrupt();
    }
    return true;
}

void Group::settle(bool is_failing) {
    if (is_failing && !await_calls({})) fail("it ended with an exception and calls in flight");
    auto deadline = Clock::now() + timeout();
    while (!order::is_settled(*sequence) && !order::is_in_callback() && !threads::are_stopped() &&
           Clock::now() < deadline) {
        std::this_thread::sleep_for(CALLBACK_POLL);
        check_interrupt();
    }
}

// Lets go of the communicator, whose calls have ended, and tells their works and futures.
void Group::release() {
    // By then nobody is left to tell, and a callback could not run.
    if (!is_finalizing()) {
        loopback.cancel();
        while (auto call = running_before(UINT64_MAX)) call->advance(Clock::now() + INTERRUPT_POLL);
    }
    is_closed_ = true;
    // Waits for the threads that were using it.
    std::unique_lock(comm_mutex_).unlock();
    outrigger_comm_destroy(comm_);
}

void Group::settle_all(bool is_failing) {
    for (auto& group : registry->living())
        if (!group->is_closing_) group->settle(is_failing);
}

void Group::close_all() {
    // All say so first, since their peers may close them in another order.
    for (auto& group : registry->living())
        if (!group->is_closing_)
            group->use([](auto* comm) { return outrigger_comm_drain(comm, 0); });
    for (auto& group : registry->living()) group->close(false);
}

void Group::close_idle() {
    for (auto& group : registry->living())
        if (!group->is_closing_ && group->await_calls({})) group->close(false);
}

}  // namespace outrigger
