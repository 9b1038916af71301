// The process group of a backend that shares it with no other.
#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace outrigger {

// PyTorch's own calls every plug-in "custom", and older ones count no collectives for it. Python is
// not told of this class, and so sees PyTorch's, on which `torch.compile` insists.
class ProcessGroup final : public c10d::ProcessGroup {
    using WorkPtr = c10::intrusive_ptr<c10d::Work>;
    using List = std::vector<at::Tensor>;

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

    // The calls that programs make on a few numbers. PyTorch's dispatcher would take longer over
    // them than the library does, so they skip it where it would only pass them on.
    WorkPtr allreduce(List& tensors, const c10d::AllreduceOptions& opts) override {
        return is_unobserved(*this, tensors) ? getBackend(c10::kCPU)->allreduce(tensors, opts)
                                             : c10d::ProcessGroup::allreduce(tensors, opts);
    }

    WorkPtr reduce(List& tensors, const c10d::ReduceOptions& opts) override {
        return is_unobserved(*this, tensors) ? getBackend(c10::kCPU)->reduce(tensors, opts)
                                             : c10d::ProcessGroup::reduce(tensors, opts);
    }

    WorkPtr broadcast(List& tensors, const c10d::BroadcastOptions& opts) override {
        return is_unobserved(*this, tensors) ? getBackend(c10::kCPU)->broadcast(tensors, opts)
                                             : c10d::ProcessGroup::broadcast(tensors, opts);
    }

private:
    // Whether no hook, profiler, mode, tensor subclass or autograd has a part in a call. It is a
    // template because only later versions have hooks.
    template <typename Self>
    static bool is_unobserved(const Self& self, const List& tensors) {
        using enum c10::DispatchKey;
        constexpr c10::DispatchKeySet passed_on{CPU, AutogradCPU, ADInplaceOrView, AutocastCPU,
                                                BackendSelect};
        if constexpr (requires { self.preHooks_; })
            if (!self.preHooks_.empty() || !self.postHooks_.empty()) return false;
        if (tensors.size() != 1 || !tensors[0].is_cpu() || tensors[0].requires_grad()) return false;
        auto keys = tensors[0].key_set() | c10::impl::tls_local_dispatch_key_set().included_;
        return (keys | passed_on) == passed_on && !at::hasCallbacks() &&
               !c10d::allow_inflight_collective_as_graph_input();
    }
};

}  // namespace outrigger
