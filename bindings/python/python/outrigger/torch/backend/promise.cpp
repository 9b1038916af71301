#include "promise.h"

#include "threads.h"
#include "work.h"

namespace outrigger {

namespace py = pybind11;

Promise::Promise(const py::object& future, c10::intrusive_ptr<Future> inner,
                 std::shared_ptr<Call> call)
    : call_(std::move(call)),
      wrapper_(future.cast<std::shared_ptr<torch::jit::PythonFutureWrapper>>()),
      completion_(sequence(), wrapper_->fut = std::move(inner)) {}

std::shared_ptr<Promise> Promise::make(const py::object& future, c10::intrusive_ptr<Future> inner,
                                       std::shared_ptr<Call> call) {
    std::shared_ptr<Promise> promise(new Promise(future, std::move(inner), std::move(call)));
    future.attr("_promise") = promise;
    return promise;
}

std::shared_ptr<order::Sequence> Promise::sequence() const {
    return call_->is_transfer ? nullptr : call_->group->sequence;
}

void Promise::of_call(const py::object& future, const std::shared_ptr<Call>& call) {
    call->group->check_process();
    auto promise = make(future, make_result_future(), call);
    py::gil_scoped_release released;
    call->follow([promise] {
        promise->completion_.run(
            [&] { complete_future(*promise->wrapper_->fut, *promise->call_); });
    });
}

void Promise::attach(py::function function, const py::object& result) {
    call_->group->check_process();
    auto callback = std::make_shared<order::Callback>(sequence());
    auto guarded = std::make_shared<torch::jit::PythonFunctionGuard>(std::move(function));
    auto next = result.is_none()
                    ? nullptr
                    : make(result, c10::make_intrusive<Future>(c10::PyObjectType::get()), call_);
    auto run = [callback, guarded, next] {
        c10::IValue value;
        std::optional<std::string> error;
        callback->run([&] {
            py::gil_scoped_acquire gil;
            try {
                value = torch::jit::toIValue(guarded->func_(), c10::PyObjectType::get());
            } catch (py::error_already_set& raised) {
                error = c10::str("a future's callback raised ", raised.what());
                // As the error of a future, for which nobody may be waiting, Ctrl-C would be lost.
                if (raised.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
            }
        });
        if (!next) {
            LOG_IF(ERROR, error.has_value()) << *error;
            return;
        }
        next->completion_.run([&] {
            Future& future = *next->wrapper_->fut;
            error ? future.setError(std::make_exception_ptr(std::runtime_error(*error)))
                  : future.markCompleted(std::move(value));
        });
    };
    py::gil_scoped_release released;
    if (wrapper_->fut->completed()) return run();
    wrapper_->fut->addCallback([run, callback](Future&) {
        // This one's collectives wait for earlier callbacks, which may need this thread.
        bool is_free = !order::is_in_callback() && callback->is_next();
        is_free || threads::are_stopped() ? run() : threads::post(run);
    });
}

void Promise::wait() const {
    py::gil_scoped_release released;
    call_->wait({});
    if (!wrapper_->fut->completed()) threads::yield_turn();
}

}  // namespace outrigger
