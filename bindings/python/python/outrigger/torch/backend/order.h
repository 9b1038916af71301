// Gives the collectives that futures' callbacks start the same order on every rank.
//
// A callback runs when its call ends, which is a different moment on each rank. So its collectives
// are ordered as if it had run when it was attached. A later collective of the group is *held*: its
// caller goes on, but it starts only once the earlier callbacks have returned.
//
//     the program                   places       the group's order
//     a = all_reduce(...)           1            a
//     a.then(f)                     2, max
//     b = all_reduce(...)           3            (held)
//       f: c = all_reduce(...)      2, 1         c
//       f returns                                b
//
// A group does not wait for callbacks on the futures of transfers, nor on those of other groups
// until one of them has used it. Those calls may depend on this group's, and would deadlock. If
// such a callback comes too late for its place, its collective is refused.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

namespace outrigger::order {

// Places are compared like the sections of a book. What a callback does comes inside its own.
using Place = std::vector<uint64_t>;

// A collective, as its order sees it.
class Ordered {
public:
    // Gives it to the library, with the order locked. If it `is_late`, it must be refused.
    virtual void start(bool is_late) = 0;
    // Follows that, with nothing locked.
    virtual void resume() = 0;

protected:
    ~Ordered() = default;
};

class Completion;

// One group's part of the order.
struct Sequence {
    std::map<Place, std::shared_ptr<Ordered>> held;
    // The callbacks on its futures that have not returned.
    std::set<Place> callbacks;
    // Its futures that have not completed.
    std::list<Completion*> futures;
    Place last_started;
    bool serves_other_groups = false;
};

// Whether no callback is pending, so that a collective can start without `submit`.
bool is_free();
// Starts `call` in its place, which may be now.
void submit(const std::shared_ptr<Sequence>& sequence, std::shared_ptr<Ordered> call);
// Whether the group has no callback or held call left.
bool is_settled(const Sequence& sequence);
bool is_in_callback();

struct Scope;

// The place of a callback, from when it is attached until it has run.
class Callback {
public:
    // `sequence` is that of the future's call, or null for a transfer.
    explicit Callback(std::shared_ptr<Sequence> sequence);
    void run(const std::function<void()>& function);
    // Whether every callback that comes before it has returned.
    bool is_next() const;

private:
    friend Completion;
    Callback(std::shared_ptr<Sequence> sequence, Scope& outer);
    void enter(Scope& outer);

    std::shared_ptr<Sequence> sequence_;
    std::shared_ptr<Scope> scope_;
};

// Orders the callbacks that C++ attaches to a future, as `collect_all` does. PyTorch does not tell
// of those, so a second reference to the future is taken to mean that it has some.
class Completion {
public:
    // `future` must be the only reference, and outlive this.
    Completion(std::shared_ptr<Sequence> sequence,
               const c10::intrusive_ptr<c10::ivalue::Future>& future);
    // Runs `complete`, which completes the future. It must be called once.
    void run(const std::function<void()>& complete);
    // Gives places to the callbacks that this thread has attached unseen. The order must be locked.
    static void look_at_all(Sequence& sequence);

private:
    void look_for_callbacks();

    std::shared_ptr<Sequence> sequence_;
    const c10::intrusive_ptr<c10::ivalue::Future>& future_;
    std::shared_ptr<Scope> creator_;
    std::list<Completion*>::iterator entry_;
    std::unique_ptr<Callback> callbacks_;
};

}  // namespace outrigger::order
