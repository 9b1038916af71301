// A call as PyTorch's `Work`.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "call.h"

namespace outrigger {

class Work final : public c10d::Work {
public:
    Work(std::shared_ptr<Call> call, c10d::OpType type)
        : c10d::Work(call->group->rank, type), call(std::move(call)) {}
    // The call goes on, since the other ranks need it.
    ~Work() override { call->watch(); }

    bool wait(Milliseconds timeout) override;
    bool isCompleted() override { return call->poll(); }
    bool isSuccess() const override { return !exception(); }
    std::exception_ptr exception() const override;
    int sourceRank() const override;
    std::vector<Tensor> result() override;
    uint64_t getSequencenumber() const override { return call->is_transfer ? 0 : call->number(); }
    // For callers in C++, such as DDP. Python's get a future whose callbacks are ordered.
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

    const std::shared_ptr<Call> call;
};

// An empty future of the type that a call's has.
c10::intrusive_ptr<c10::ivalue::Future> make_result_future();
// Gives it the outcome of `call`, which has ended.
void complete_future(c10::ivalue::Future& future, const Call& call);

}  // namespace outrigger
