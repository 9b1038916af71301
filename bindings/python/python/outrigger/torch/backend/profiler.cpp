#include "profiler.h"

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

namespace outrigger {

std::unique_ptr<ProfilerEvent> ProfilerEvent::begin(const Group& group, const char* name,
                                                    Tensors inputs, Tensors outputs) {
    if (!at::hasCallbacks()) return nullptr;
    auto count = [](Tensors tensors) {
        int64_t total = 0;
        for (const Tensor& tensor : tensors) total += tensor.numel();
        return total;
    };
    std::vector<Tensor> shown = (inputs.empty() ? outputs : inputs).vec();
    // The record from which trace analysers take a collective's size and group.
    RECORD_PARAM_COMMS_DATA(
        std::make_tuple(static_cast<int64_t>(group.collectives() + 1), false),
        std::make_tuple(group.name(), group.description()), inputs.vec(), outputs.vec(), group.rank,
        name, count(inputs), count(outputs), shown.empty() ? at::kByte : shown[0].scalar_type(),
        std::vector<int64_t>(), std::vector<int64_t>(), group.ranks[0], group.stride, group.size);
    std::string title = c10::str("outrigger:", name);
    return std::unique_ptr<ProfilerEvent>(
        new ProfilerEvent(group.rank, c10d::OpType::UNKNOWN, title.c_str(), shown));
}

}  // namespace outrigger
