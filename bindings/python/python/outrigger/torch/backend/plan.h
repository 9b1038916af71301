// The library's calls that make up one of PyTorch's, and the copies around them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <utility>
#include <vector>

#include "outrigger.h"

namespace outrigger {

using at::Tensor;
using Tensors = at::ArrayRef<Tensor>;
using Counts = std::vector<size_t>;

// Hides the backend's own operators from autograd, autocast and Python's modes while it lives.
struct PlainOperators {
    c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks};
};

// One call of the library.
struct Step {
    outrigger_collective_t collective;
    outrigger_op_t op = OUTRIGGER_SUM;
    // The root, or the peer of a transfer.
    int64_t root = 0;
    // Each rank's count in an uneven input, and in an uneven output.
    Counts inputs = {}, outputs = {};
    int64_t tag = 0;
    uint64_t flags = 0;
    // With none, the library refuses the call.
    uint32_t dtype = 0;
    void *input = nullptr, *output = nullptr;
    size_t input_count = 0, output_count = 0;

    // It points into this step.
    outrigger_args_t arguments() const;

    bool is_transfer() const {
        return collective == OUTRIGGER_SEND || collective == OUTRIGGER_RECEIVE;
    }
};

// It is made whole, with every argument checked, before any of its steps starts. A *dense* tensor
// is one whose values are its bytes in order, so that a step can take it as it is.
struct Plan {
    c10::SmallVector<Step, 1> steps;
    // What keeps the steps' memory alive, whatever becomes of the tensors.
    c10::SmallVector<c10::Storage, 2> storages;
    // Targets and their sources, to be copied once the steps have ended.
    std::vector<std::pair<Tensor, Tensor>> copies;
    // The caller's tensors that the steps or the copies write.
    c10::SmallVector<Tensor, 1> written;

    // Each adds a step on dense tensors.
    void in_place(Step step, const Tensor& data);
    void between(Step step, const Tensor& source, const Tensor& target);

    // A dense tensor whose values `tensor` gets in the end. `update` starts it with those it has.
    Tensor write(const Tensor& tensor);
    Tensor update(const Tensor& tensor);
    // A dense tensor whose pieces `tensors` get in the end.
    Tensor write_all(Tensors tensors);
    void copy_later(const Tensor& target, const Tensor& source);

private:
    void* keep(const Tensor& dense, size_t& count);
};

// A dense tensor with the values of `tensor`.
Tensor read(const Tensor& tensor);
// A new dense tensor with the values of all `tensors`, one after another.
Tensor read_all(Tensors tensors);

// Refuses a tensor whose elements are not in this process's memory.
void check(const Tensor& tensor);
// Whether two dense tensors share a byte.
bool overlap(const Tensor& one, const Tensor& other);

}  // namespace outrigger
