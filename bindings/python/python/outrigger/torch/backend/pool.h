// Tensors in the library's pool, where peers, NICs and DPUs reach them directly.
#pragma once

#include <ATen/core/Tensor.h>

namespace outrigger {

// Zeroed, and not resizable. It throws OutOfMemoryError if the pool cannot grow.
at::Tensor pooled_tensor(int64_t count, at::ScalarType type);

bool is_pooled(const at::Tensor& tensor);

}  // namespace outrigger
