#include "work.h"

#include <torch/csrc/autograd/engine.h>

#include "exceptions.h"

namespace outrigger {

bool Work::wait(Milliseconds timeout) {
    // So long a limit would overflow the clock.
    constexpr std::chrono::hours FOR_EVER{24 * 365 * 100};
    call->wait(timeout.count() > 0 ? std::optional(std::min<Milliseconds>(timeout, FOR_EVER))
                                   : std::nullopt);
    call->wait_for_followers();
    if (auto error = call->error()) std::rethrow_exception(error);
    return true;
}

std::exception_ptr Work::exception() const {
    call->poll();
    return call->error();
}

int Work::sourceRank() const {
    TORCH_CHECK(call->poll() && call->source >= 0, "only a receive that has ended has a source");
    return call->source;
}

std::vector<Tensor> Work::result() {
    wait(kNoTimeout);
    return {call->results.begin(), call->results.end()};
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
    auto future = make_result_future();
    call->follow([future, ended = call.get()] { complete_future(*future, *ended); });
    // DDP is about to wait on the future, where its core is idle, Ctrl-C is not heard and an error
    // loses its type. So its backward pass first waits here.
    if (torch::autograd::get_current_graph_task_id() != -1 && (!call->has_ended() || call->error()))
        torch::autograd::Engine::get_default_engine().queue_callback([call = call] {
            call->wait({});
            if (auto error = call->error()) throw_as_python(error);
        });
    return future;
}

c10::intrusive_ptr<c10::ivalue::Future> make_result_future() {
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
}

void complete_future(c10::ivalue::Future& future, const Call& call) {
    if (auto error = call.error())
        future.setError(error);
    else
        future.markCompleted(std::vector(call.results.begin(), call.results.end()));
}

}  // namespace outrigger
