// The backend. Its methods and their names are those that PyTorch calls.
//
// Those without `override` are not in every version of PyTorch.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "group.h"
#include "planner.h"

namespace outrigger {

class Backend final : public c10d::Backend {
    using WorkPtr = c10::intrusive_ptr<c10d::Work>;
    using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
    using StorePtr = c10::intrusive_ptr<c10d::Store>;
    using OptionsPtr = c10::intrusive_ptr<Options>;
    using List = std::vector<Tensor>;
    using Lists = std::vector<List>;

public:
    // Makes the backend of `rank` among the processes that have the given global ranks.
    using Join = BackendPtr (*)(StorePtr store, int rank, std::vector<int64_t> ranks,
                                Milliseconds timeout);

    // `name` stands until PyTorch gives it one.
    Backend(std::shared_ptr<Group> group, std::string name, StorePtr store, Join join);
    ~Backend() override;

    const std::string getBackendName() const override { return "outrigger"; }
    uint64_t getSequenceNumberForGroup() override { return group_->collectives(); }
    void setSequenceNumberForGroup() {}
    OptionsPtr getBackendOptions();
    void setTimeout(Milliseconds timeout);
    c10d::ErrorType getError() override;
    std::string dump();
    bool is_offloaded();
    Group& open_group();

    void abort() override;
    void shutdown() override;

    bool supportsSplitting() const override { return true; }
    BackendPtr split(const StorePtr& store, const std::vector<int>& ranks, const OptionsPtr& opts);
    bool supportsShrinking() const { return true; }
    BackendPtr shrink(const std::vector<int64_t>& excluded, int flags, const OptionsPtr& opts);

    // DDP takes its buckets from here, so that they lie in the pool.
    bool supportsTensorAlloc(c10::DeviceIndex device) override { return device < 0; }
    Tensor allocateTensor(long count, at::TensorOptions options) override;

    WorkPtr allreduce(List& tensors, const c10d::AllreduceOptions& opts) override;
    WorkPtr allreduce_coalesced(List& tensors,
                                const c10d::AllreduceCoalescedOptions& opts) override;
    WorkPtr reduce(List& tensors, const c10d::ReduceOptions& opts) override;
    WorkPtr broadcast(List& tensors, const c10d::BroadcastOptions& opts) override;
    WorkPtr allgather(Lists& outputs, List& inputs, const c10d::AllgatherOptions& opts) override;
    WorkPtr allgather_coalesced(Lists& outputs, List& inputs,
                                const c10d::AllgatherOptions& opts) override;
    WorkPtr _allgather_base(Tensor& output, Tensor& input,
                            const c10d::AllgatherOptions& opts) override;
    WorkPtr allgather_into_tensor_coalesced(List& outputs, List& inputs,
                                            const c10d::AllgatherOptions& opts) override;
    WorkPtr reduce_scatter(List& outputs, Lists& inputs,
                           const c10d::ReduceScatterOptions& opts) override;
    WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input,
                                 const c10d::ReduceScatterOptions& opts) override;
    WorkPtr reduce_scatter_tensor_coalesced(List& outputs, List& inputs,
                                            const c10d::ReduceScatterOptions& opts) override;
    WorkPtr gather(Lists& outputs, List& inputs, const c10d::GatherOptions& opts) override;
    WorkPtr gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& opts);
    WorkPtr scatter(List& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override;
    WorkPtr alltoall(List& outputs, List& inputs, const c10d::AllToAllOptions& opts) override;
    WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                          std::vector<int64_t>& input_rows,
                          const c10d::AllToAllOptions& opts) override;
    WorkPtr barrier(const c10d::BarrierOptions& opts) override;
    // Every barrier that times out names all the ranks that are missing.
    void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

    WorkPtr send(List& tensors, int peer, int tag) override;
    WorkPtr recv(List& tensors, int peer, int tag) override;
    WorkPtr recvAnysource(List& tensors, int tag) override;

private:
    // How a call is shown by the profiler and the flight recorder.
    struct Shown {
        c10d::OpType type;
        const char* name;
        Tensors inputs, outputs;
    };

    template <typename CallOptions, typename Add>
    WorkPtr collective(const Shown& shown, const CallOptions& opts, Add add_steps);
    WorkPtr transfer(const Shown& shown, Step step);
    WorkPtr allreduce_sparse_now(Tensor& tensor, const c10d::AllreduceOptions& opts);

    const std::shared_ptr<Group> group_;
    const std::string first_name_;
    const StorePtr store_;
    const Join join_;
};

}  // namespace outrigger
