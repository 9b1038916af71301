#include "pool.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include "outrigger.h"

namespace outrigger {
namespace {

void free_pooled(void* address) {
    outrigger_mem_free(address);
}

}  // namespace

at::Tensor pooled_tensor(int64_t count, at::ScalarType type) {
    size_t bytes;
    void* address;
    TORCH_CHECK_WITH(OutOfMemoryError,
                     !__builtin_mul_overflow(count, c10::elementSize(type), &bytes), count,
                     " elements overflow the address space");
    TORCH_CHECK_WITH(OutOfMemoryError, outrigger_mem_alloc(bytes, &address) == OUTRIGGER_OK,
                     outrigger_last_error());
    c10::Storage storage({}, bytes, {address, address, free_pooled, at::kCPU},
                         c10::GetCPUAllocator(), false);
    at::Tensor tensor = at::empty({0}, at::TensorOptions(type).device(at::kCPU));
    return tensor.set_(storage, 0, {count});
}

bool is_pooled(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.has_storage() && tensor.numel() > 0 &&
           tensor.storage().data_ptr().get_deleter() == free_pooled;
}

}  // namespace outrigger
