#include "plan.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "types.h"

namespace outrigger {
namespace {

bool is_dense(const Tensor& tensor) {
    check(tensor);
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// A new tensor, and a piece of it in the shape of each of `tensors`.
std::pair<Tensor, std::vector<Tensor>> make_packed(Tensors tensors) {
    int64_t total = 0, offset = 0;
    for (const Tensor& tensor : tensors) {
        check(tensor);
        total += tensor.numel();
    }
    Tensor packed = at::empty({total}, tensors[0].dtype());
    std::vector<Tensor> pieces;
    for (const Tensor& tensor : tensors) {
        pieces.push_back(packed.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
        offset += tensor.numel();
    }
    return {packed, pieces};
}

}  // namespace

outrigger_args_t Step::arguments() const {
    bool is_rank = root >= 0 && root <= UINT32_MAX;
    return {.struct_size = sizeof(outrigger_args_t),
            .collective = collective,
            .dtype = dtype,
            .op = op,
            .root = is_rank ? static_cast<uint32_t>(root) : UINT32_MAX,
            .tag = static_cast<uint64_t>(tag),
            .flags = flags,
            .src = input,
            .src_count = input_count,
            .dst = output,
            .dst_count = output_count,
            .src_counts = inputs.data(),
            .src_offsets = nullptr,
            .dst_counts = outputs.data(),
            .dst_offsets = nullptr};
}

void Plan::in_place(Step step, const Tensor& data) {
    step.dtype = carrier(data.scalar_type()).dtype;
    if (step.collective == OUTRIGGER_SEND) {
        step.input = keep(data, step.input_count);
    } else {
        step.flags |= OUTRIGGER_IN_PLACE;
        step.output = keep(data, step.output_count);
    }
    steps.push_back(std::move(step));
}

void Plan::between(Step step, const Tensor& source, const Tensor& target) {
    step.dtype = carrier(source.scalar_type()).dtype;
    step.input = keep(overlap(source, target) ? source.clone() : source, step.input_count);
    step.output = keep(target, step.output_count);
    steps.push_back(std::move(step));
}

Tensor Plan::write(const Tensor& tensor) {
    if (is_dense(tensor)) return written.emplace_back(tensor);
    Tensor dense = at::empty(tensor.sizes(), tensor.dtype());
    copy_later(tensor, dense);
    return dense;
}

Tensor Plan::update(const Tensor& tensor) {
    Tensor dense = write(tensor);
    return dense.is_same(tensor) ? dense : dense.copy_(tensor);
}

Tensor Plan::write_all(Tensors tensors) {
    auto [packed, pieces] = make_packed(tensors);
    for (size_t index = 0; index < tensors.size(); index++)
        copy_later(tensors[index], pieces[index]);
    return packed;
}

void Plan::copy_later(const Tensor& target, const Tensor& source) {
    for (int64_t dim = 0; target.numel() > 0 && dim < target.dim(); dim++)
        TORCH_CHECK_VALUE(target.size(dim) == 1 || target.stride(dim) != 0,
                          "an expanded tensor cannot be an output: its elements coincide");
    written.push_back(target);
    // An alias, since the caller may reshape its own tensor meanwhile.
    copies.emplace_back(target.alias(), source);
}

void* Plan::keep(const Tensor& dense, size_t& count) {
    count = count_of(dense);
    storages.push_back(dense.storage());
    return count ? dense.data_ptr() : nullptr;
}

Tensor read(const Tensor& tensor) {
    return is_dense(tensor) ? tensor : read_all(tensor);
}

Tensor read_all(Tensors tensors) {
    auto [packed, pieces] = make_packed(tensors);
    for (size_t index = 0; index < tensors.size(); index++) pieces[index].copy_(tensors[index]);
    return packed;
}

void check(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_cpu(), "outrigger takes CPU tensors, and this one is on ",
                      tensor.device());
    TORCH_CHECK_VALUE(!tensor.is_nested() && !tensor.is_quantized(),
                      "this call takes dense tensors, and one is ",
                      tensor.is_nested() ? "nested" : "quantized");
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "this call takes dense tensors, and one is ",
                      tensor.layout());
    if (tensor.numel() == 0) return;
    size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                     tensor.itemsize(), tensor.storage_offset());
    TORCH_CHECK_VALUE(tensor.storage().data() && needed <= tensor.storage().nbytes(),
                      "a tensor's storage has been freed, or is too small for it");
}

bool overlap(const Tensor& one, const Tensor& other) {
    auto first = reinterpret_cast<uintptr_t>(one.const_data_ptr());
    auto second = reinterpret_cast<uintptr_t>(other.const_data_ptr());
    return std::max(first, second) < std::min(first + one.nbytes(), second + other.nbytes());
}

}  // namespace outrigger
