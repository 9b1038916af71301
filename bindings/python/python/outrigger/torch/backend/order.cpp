#include "order.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

namespace outrigger::order {

// The program itself, or one run of a callback.
struct Scope {
    Place place;
    std::shared_ptr<Sequence> sequence;
    uint64_t count = 0;

    Place inside(uint64_t index) const {
        Place result = place;
        result.push_back(index);
        return result;
    }

    Place next() { return inside(++count); }
    // What it has yet to do comes after all that it has done.
    Place rest() const { return inside(UINT64_MAX); }
};

namespace {

// How many of a group's latest futures a collective looks at, so that it takes a constant time.
constexpr int MOST_LOOKS = 1024;

struct Order {
    std::mutex mutex;
    std::shared_ptr<Scope> program = std::make_shared<Scope>();
    // Of every group.
    std::set<Place> callbacks;
    std::set<std::shared_ptr<Sequence>> holding;
    // Counts the callbacks that have not returned, and the futures that may have some.
    std::atomic<size_t> pending = 0;
};

Order* shared = [] {
    pthread_atfork(nullptr, nullptr, [] { shared = new Order; });
    return new Order;
}();

thread_local const std::shared_ptr<Scope>* running = nullptr;

const std::shared_ptr<Scope>& current_scope() {
    return running ? *running : shared->program;
}

using Started = std::vector<std::shared_ptr<Ordered>>;

// Starts the held calls that no callback comes before. Returns whether none is left.
bool start_held(Sequence& sequence, Started& started) {
    const auto& callbacks = sequence.serves_other_groups ? shared->callbacks : sequence.callbacks;
    while (!sequence.held.empty()) {
        if (!callbacks.empty() && *callbacks.begin() < sequence.held.begin()->first) return false;
        auto first = sequence.held.extract(sequence.held.begin());
        bool is_late = first.key() < sequence.last_started;
        if (!is_late) sequence.last_started = std::move(first.key());
        first.mapped()->start(is_late);
        started.push_back(std::move(first.mapped()));
    }
    return true;
}

}  // namespace

bool is_free() {
    return shared->pending.load(std::memory_order_acquire) == 0;
}

void submit(const std::shared_ptr<Sequence>& sequence, std::shared_ptr<Ordered> call) {
    Started started;
    {
        std::lock_guard lock(shared->mutex);
        const std::shared_ptr<Scope>& scope = current_scope();
        Completion::look_at_all(*sequence);
        sequence->serves_other_groups |= scope->sequence && scope->sequence != sequence;
        sequence->held.emplace(scope->next(), std::move(call));
        if (!start_held(*sequence, started)) shared->holding.insert(sequence);
    }
    for (auto& each : started) each->resume();
}

bool is_settled(const Sequence& sequence) {
    std::lock_guard lock(shared->mutex);
    return sequence.held.empty() && sequence.callbacks.empty() && sequence.futures.empty();
}

bool is_in_callback() {
    return running != nullptr;
}

Callback::Callback(std::shared_ptr<Sequence> sequence) : sequence_(std::move(sequence)) {
    std::lock_guard lock(shared->mutex);
    if (sequence_) Completion::look_at_all(*sequence_);
    enter(*current_scope());
}

// With the order locked.
Callback::Callback(std::shared_ptr<Sequence> sequence, Scope& outer)
    : sequence_(std::move(sequence)) {
    enter(outer);
}

void Callback::enter(Scope& outer) {
    scope_ = std::make_shared<Scope>(Scope{outer.next(), sequence_});
    shared->pending++;
    if (!sequence_) return;
    sequence_->callbacks.insert(scope_->rest());
    shared->callbacks.insert(scope_->rest());
}

bool Callback::is_next() const {
    std::lock_guard lock(shared->mutex);
    return shared->callbacks.empty() || scope_->place < *shared->callbacks.begin();
}

void Callback::run(const std::function<void()>& function) {
    auto leave = c10::make_scope_exit([&, outer = std::exchange(running, &scope_)] {
        running = outer;
        Started started;
        {
            std::lock_guard lock(shared->mutex);
            if (sequence_) sequence_->callbacks.erase(scope_->rest());
            shared->callbacks.erase(scope_->rest());
            std::erase_if(shared->holding, [&](auto& it) { return start_held(*it, started); });
            shared->pending--;
        }
        for (auto& each : started) each->resume();
    });
    function();
}

Completion::Completion(std::shared_ptr<Sequence> sequence,
                       const c10::intrusive_ptr<c10::ivalue::Future>& future)
    : sequence_(std::move(sequence)), future_(future) {
    std::lock_guard lock(shared->mutex);
    creator_ = current_scope();
    if (sequence_) entry_ = sequence_->futures.insert(sequence_->futures.end(), this);
    shared->pending++;
}

void Completion::look_at_all(Sequence& sequence) {
    auto future = sequence.futures.end();
    std::advance(future, -std::min<int64_t>(sequence.futures.size(), MOST_LOOKS));
    for (; future != sequence.futures.end(); ++future)
        if ((*future)->creator_ == current_scope()) (*future)->look_for_callbacks();
}

void Completion::look_for_callbacks() {
    if (!callbacks_ && future_.use_count() > 1)
        callbacks_.reset(new Callback(sequence_, *creator_));
}

void Completion::run(const std::function<void()>& complete) {
    {
        std::lock_guard lock(shared->mutex);
        look_for_callbacks();
        if (sequence_) sequence_->futures.erase(entry_);
        shared->pending--;
    }
    callbacks_ ? callbacks_->run(complete) : complete();
}

}  // namespace outrigger::order
