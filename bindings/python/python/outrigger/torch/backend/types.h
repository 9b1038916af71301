// PyTorch's types and operators in the library's words.
#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "outrigger.h"

namespace outrigger {

// The library's type for one of PyTorch's, and how many of those make one element.
struct Carrier {
    outrigger_dtype_t dtype;
    size_t width;
};

// A type that the library cannot compute in, such as an 8-bit float, moves as bytes.
Carrier carrier(at::ScalarType type);

// The length of a tensor in its carrier.
inline size_t count_of(const at::Tensor& tensor) {
    return tensor.numel() * carrier(tensor.scalar_type()).width;
}

struct Reduction {
    outrigger_op_t op;
    // What each input is first multiplied by, if it is defined.
    at::Tensor factor;

    // Refuses an operator that makes no sense for the type.
    Reduction(at::ScalarType type, const c10d::ReduceOp& op);

    // `source`, or a copy that is multiplied by the factor.
    at::Tensor scaled(const at::Tensor& source) const {
        return factor.defined() ? source.clone().mul_(factor) : source;
    }

    // Reduces `other` into `total`, on this rank alone.
    void combine(at::Tensor& total, const at::Tensor& other) const;
};

}  // namespace outrigger
