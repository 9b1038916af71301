#include "loopback.h"

#include <cstring>

#include "call.h"

namespace outrigger {

void Loopback::post(std::shared_ptr<Call> call) {
    const Step& step = call->plan.steps[0];
    std::unique_lock lock(mutex_);
    auto& queue = waiting_[step.tag];
    if (queue.empty() || queue.front()->plan.steps[0].collective == step.collective)
        return queue.push_back(std::move(call));
    std::shared_ptr<Call> other = std::move(queue.front());
    queue.pop_front();
    if (queue.empty()) waiting_.erase(step.tag);
    lock.unlock();

    bool is_send = step.collective == OUTRIGGER_SEND;
    const Call &send = is_send ? *call : *other, &receive = is_send ? *other : *call;
    const Step &from = send.plan.steps[0], &to = receive.plan.steps[0];
    std::exception_ptr error;
    if (from.dtype != to.dtype || from.input_count != to.output_count)
        error = std::make_exception_ptr(Failure(
            c10::str("a send of ", send.results[0].numel(), " ", send.results[0].scalar_type(),
                     " to this rank itself met a receive of ", receive.results[0].numel(), " ",
                     receive.results[0].scalar_type(), " with tag ", step.tag)));
    else if (from.input_count > 0)
        std::memmove(to.output, from.input, send.results[0].nbytes());
    other->complete(error);
    call->complete(error);
}

void Loopback::cancel() {
    std::unique_lock lock(mutex_);
    auto waiting = std::exchange(waiting_, {});
    lock.unlock();
    for (auto& [tag, queue] : waiting)
        for (auto& call : queue)
            call->complete(std::make_exception_ptr(
                Failure(c10::str("the process group was destroyed before a transfer with tag ", tag,
                                 " between this rank and itself was met"))));
}

}  // namespace outrigger
