// The other half of a future that Python has: it completes it, and runs its callbacks in order.
#pragma once

#include <torch/csrc/jit/python/pybind_utils.h>

#include "call.h"

namespace outrigger {

class Promise : public std::enable_shared_from_this<Promise> {
public:
    // All of these need the GIL. `future` is a new `outrigger.torch._future.Future`.
    static void of_call(const pybind11::object& future, const std::shared_ptr<Call>& call);
    // `result` is another, which gets what `function` returns, or else None.
    void attach(pybind11::function function, const pybind11::object& result);
    // Does the work of the call from which the future comes, which need not be its own.
    void wait() const;

private:
    using Future = c10::ivalue::Future;

    Promise(const pybind11::object& future, c10::intrusive_ptr<Future> inner,
            std::shared_ptr<Call> call);
    static std::shared_ptr<Promise> make(const pybind11::object& future,
                                         c10::intrusive_ptr<Future> inner,
                                         std::shared_ptr<Call> call);
    std::shared_ptr<order::Sequence> sequence() const;

    const std::shared_ptr<Call> call_;
    const std::shared_ptr<torch::jit::PythonFutureWrapper> wrapper_;
    order::Completion completion_;
};

}  // namespace outrigger
