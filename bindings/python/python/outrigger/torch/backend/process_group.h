// The process group of a backend that shares it with no other.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace outrigger {

// PyTorch's own calls every plug-in "custom", and older ones count no collectives for it. Python is
// not told of this class, and so sees PyTorch's, on which `torch.compile` insists.
class ProcessGroup final : public c10d::ProcessGroup {
public:
    ProcessGroup(c10::intrusive_ptr<c10d::Store> store, c10::intrusive_ptr<c10d::Backend> backend)
        : c10d::ProcessGroup(std::move(store), backend->getRank(), backend->getSize()) {
        setDefaultBackend(BackendType::CUSTOM);
        setBackend(c10::kCPU, BackendType::CUSTOM, std::move(backend));
    }

    const std::string getBackendName() const override {
        return getDefaultBackend()->getBackendName();
    }

    uint64_t getSequenceNumberForGroup() override {
        return getDefaultBackend()->getSequenceNumberForGroup();
    }
};

}  // namespace outrigger
