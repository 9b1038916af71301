// The backend's calls.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/tensor.h>

#include "backend.h"
#include "work.h"

namespace outrigger {
namespace {

using c10d::OpType;

template <typename T>
const T& only_one(at::ArrayRef<T> items, const char* what = "tensor") {
    TORCH_CHECK_VALUE(items.size() == 1, "this call takes one ", what, " on each rank, not ",
                      items.size());
    return items[0];
}

const Tensor& one(Tensors tensors) {
    return only_one(tensors);
}

Tensors one_list(at::ArrayRef<std::vector<Tensor>> lists) {
    return only_one(lists, "list of tensors");
}

// A rank that is not the root may have no list.
Tensors first_list(at::ArrayRef<std::vector<Tensor>> lists) {
    return lists.empty() ? Tensors() : lists[0];
}

std::vector<Tensor> flatten(at::ArrayRef<std::vector<Tensor>> lists) {
    std::vector<Tensor> all;
    for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
}

bool are_even(Tensors tensors) {
    return std::all_of(tensors.begin(), tensors.end(),
                       [&](const Tensor& tensor) { return tensor.numel() == tensors[0].numel(); });
}

void check_pairs(Tensors outputs, Tensors inputs) {
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "there are ", outputs.size(),
                      " outputs for ", inputs.size(), " inputs");
}

// The trace analyser reads one shape on each side, so that of a list is its number of elements.
void set_shape(c10::DimVector& shape, Tensors tensors) {
    if (tensors.size() == 1)
        return shape.assign(tensors[0].sizes().begin(), tensors[0].sizes().end());
    shape.assign(1, 0);
    for (const Tensor& tensor : tensors) shape[0] += tensor.numel();
}

// The library writes through raw addresses, which autograd would not notice.
void mark_written(Plan& plan) {
    for (const Tensor& tensor : plan.written)
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    plan.written.clear();
}

// Gives the place of a call that could not be planned to `stand_in`, which the library refuses in
// turn. So no other rank takes this one's next call for it.
void refuse(const std::shared_ptr<Group>& group, Step stand_in) {
    auto call = std::make_shared<Call>(group);
    call->is_transfer = stand_in.is_transfer();
    call->plan.steps.push_back(std::move(stand_in));
    try {
        call->submit(false);
    } catch (const c10::Error&) {
        // The caller has the real cause.
    }
}

}  // namespace

template <typename CallOptions, typename Add>
Backend::WorkPtr Backend::collective(const Shown& shown, const CallOptions& opts, Add add_steps) {
    Group& group = open_group();
    auto call = std::make_shared<Call>(group_);
    try {
        PlainOperators plain;
        add_steps(Planner{call->plan, rank_, size_});
    } catch (const std::exception&) {
        refuse(group_, {OUTRIGGER_ALLREDUCE});
        throw;
    }
    mark_written(call->plan);
    call->results.append(shown.outputs.begin(), shown.outputs.end());
    if (opts.timeout.count() > 0) call->timeout = opts.timeout;

    Tensors typical = shown.inputs.empty() ? shown.outputs : shown.inputs;
    call->signature.name = shown.name;
    if (!typical.empty()) call->signature.type = typical[0].scalar_type();
    // The analyser wants every rank's shapes to be the same, which uneven blocks are only in sum.
    Tensors all = shown.type == OpType::ALLGATHER ? shown.outputs : shown.inputs;
    bool is_uneven = std::string_view(shown.name).ends_with("_v");
    set_shape(call->signature.input, is_uneven ? all : shown.inputs);
    set_shape(call->signature.output, is_uneven ? all : shown.outputs);
    call->event = ProfilerEvent::begin(group, shown.name, shown.inputs, shown.outputs);

    call->submit(!opts.asyncOp);
    return c10::make_intrusive<Work>(std::move(call), shown.type);
}

Backend::WorkPtr Backend::allreduce(List& tensors, const c10d::AllreduceOptions& opts) {
    if (tensors.size() == 1 && tensors[0].is_sparse())
        return allreduce_sparse_now(tensors[0], opts);
    return collective({OpType::ALLREDUCE, "all_reduce", tensors, tensors}, opts,
                      [&](Planner planner) { planner.allreduce(tensors, opts.reduceOp); });
}

// It blocks, since the sizes of the later calls are the result of the first.
Backend::WorkPtr Backend::allreduce_sparse_now(Tensor& tensor, const c10d::AllreduceOptions& opts) {
    Group& group = open_group();
    if (opts.reduceOp.op_ != c10d::ReduceOp::SUM) {
        refuse(group_, {OUTRIGGER_ALLREDUCE});
        TORCH_CHECK_VALUE(false, "outrigger reduces sparse tensors only with ReduceOp.SUM");
    }
    auto gather_rows = [&](const Tensor& own, const std::vector<int64_t>& rows) {
        std::vector<int64_t> shape = own.sizes().vec();
        shape[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
        Tensor gathered = own.new_empty(shape);
        Lists outputs{gathered.split_with_sizes(rows)};
        List inputs{own};
        allgather(outputs, inputs, {.timeout = opts.timeout, .asyncOp = false})->wait();
        return gathered;
    };
    auto call = std::make_shared<Call>(group_);
    call->event = ProfilerEvent::begin(group, "sparse_all_reduce", tensor, tensor);
    call->results.push_back(tensor);
    call->plan.written.push_back(tensor);
    {
        PlainOperators plain;
        Tensor own = tensor.coalesce();
        std::vector<int64_t> heading{own._nnz(), own.sparse_dim()}, rows;
        heading.insert(heading.end(), own.sizes().begin(), own.sizes().end());
        Tensor headings =
            gather_rows(at::tensor(heading).unsqueeze(0), std::vector<int64_t>(size_, 1));
        auto heading_of = [&](int member) {
            return at::IntArrayRef(headings.data_ptr<int64_t>() + member * heading.size(),
                                   heading.size());
        };
        for (int member = 0; member < size_; member++) {
            TORCH_CHECK_VALUE(heading_of(member).slice(1) == heading_of(0).slice(1),
                              "sparse tensors differ in shape or in sparse dimensions: ",
                              heading_of(0).slice(2), " on rank ", group.ranks[0], " and ",
                              heading_of(member).slice(2), " on rank ", group.ranks[member]);
            rows.push_back(heading_of(member)[0]);
        }
        Tensor indices = gather_rows(own._indices().t(), rows).t();
        Tensor values = gather_rows(own._values(), rows);
        tensor.copy_(
            at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce());
    }
    mark_written(call->plan);
    call->complete(nullptr);
    return c10::make_intrusive<Work>(std::move(call), OpType::_ALLREDUCE_SPARSE);
}

Backend::WorkPtr Backend::allreduce_coalesced(List& tensors,
                                              const c10d::AllreduceCoalescedOptions& opts) {
    return collective({OpType::ALLREDUCE_COALESCED, "all_reduce", tensors, tensors}, opts,
                      [&](Planner planner) { planner.allreduce_each(tensors, opts.reduceOp); });
}

Backend::WorkPtr Backend::reduce(List& tensors, const c10d::ReduceOptions& opts) {
    return collective({OpType::REDUCE, "reduce", tensors, tensors}, opts, [&](Planner planner) {
        planner.reduce(one(tensors), opts.reduceOp, opts.rootRank);
    });
}

Backend::WorkPtr Backend::broadcast(List& tensors, const c10d::BroadcastOptions& opts) {
    return collective(
        {OpType::BROADCAST, "broadcast", tensors, tensors}, opts,
        [&](Planner planner) { planner.broadcast(tensors, opts.rootRank, opts.rootTensor); });
}

Backend::WorkPtr Backend::allgather(Lists& outputs, List& inputs,
                                    const c10d::AllgatherOptions& opts) {
    Tensors blocks = first_list(outputs);
    const char* name = are_even(blocks) ? "all_gather" : "all_gather_v";
    return collective({OpType::ALLGATHER, name, inputs, blocks}, opts, [&](Planner planner) {
        planner.allgather_list(one_list(outputs), one(inputs));
    });
}

Backend::WorkPtr Backend::allgather_coalesced(Lists& outputs, List& inputs,
                                              const c10d::AllgatherOptions& opts) {
    List all = flatten(outputs);
    return collective({OpType::ALLGATHER_COALESCED, "all_gather", inputs, all}, opts,
                      [&](Planner planner) {
                          for (const List& list : outputs) check_pairs(list, inputs);
                          for (size_t index = 0; index < inputs.size(); index++) {
                              List blocks;
                              for (const List& list : outputs) blocks.push_back(list[index]);
                              planner.allgather_list(blocks, inputs[index]);
                          }
                      });
}

Backend::WorkPtr Backend::_allgather_base(Tensor& output, Tensor& input,
                                          const c10d::AllgatherOptions& opts) {
    return collective({OpType::_ALLGATHER_BASE, "_all_gather_base", input, output}, opts,
                      [&](Planner planner) { planner.allgather(output, input); });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(List& outputs, List& inputs,
                                                          const c10d::AllgatherOptions& opts) {
    return collective({OpType::COALESCED, "all_gather_into_tensor_coalesced", inputs, outputs},
                      opts, [&](Planner planner) {
                          check_pairs(outputs, inputs);
                          for (size_t index = 0; index < inputs.size(); index++)
                              planner.allgather(outputs[index], inputs[index]);
                      });
}

Backend::WorkPtr Backend::reduce_scatter(List& outputs, Lists& inputs,
                                         const c10d::ReduceScatterOptions& opts) {
    Tensors blocks = first_list(inputs);
    const char* name = are_even(blocks) ? "reduce_scatter" : "reduce_scatter_v";
    return collective({OpType::REDUCE_SCATTER, name, blocks, outputs}, opts, [&](Planner planner) {
        planner.reduce_scatter_list(one(outputs), one_list(inputs), opts.reduceOp);
    });
}

Backend::WorkPtr Backend::_reduce_scatter_base(Tensor& output, Tensor& input,
                                               const c10d::ReduceScatterOptions& opts) {
    return collective(
        {OpType::_REDUCE_SCATTER_BASE, "_reduce_scatter_base", input, output}, opts,
        [&](Planner planner) { planner.reduce_scatter(output, input, opts.reduceOp); });
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(List& outputs, List& inputs,
                                                          const c10d::ReduceScatterOptions& opts) {
    return collective({OpType::COALESCED, "reduce_scatter_tensor_coalesced", inputs, outputs}, opts,
                      [&](Planner planner) {
                          check_pairs(outputs, inputs);
                          for (size_t index = 0; index < inputs.size(); index++)
                              planner.reduce_scatter(outputs[index], inputs[index], opts.reduceOp);
                      });
}

Backend::WorkPtr Backend::gather(Lists& outputs, List& inputs, const c10d::GatherOptions& opts) {
    Tensors blocks = first_list(outputs);
    return collective({OpType::GATHER, "gather", inputs, blocks}, opts, [&](Planner planner) {
        planner.gather_list(outputs.empty() ? blocks : one_list(outputs), one(inputs),
                            opts.rootRank);
    });
}

Backend::WorkPtr Backend::gather_single(Tensor& output, Tensor& input,
                                        const c10d::GatherOptions& opts) {
    return collective({OpType::GATHER, "gather", input, output}, opts,
                      [&](Planner planner) { planner.gather(output, input, opts.rootRank); });
}

Backend::WorkPtr Backend::scatter(List& outputs, Lists& inputs, const c10d::ScatterOptions& opts) {
    Tensors blocks = first_list(inputs);
    return collective({OpType::SCATTER, "scatter", blocks, outputs}, opts, [&](Planner planner) {
        planner.scatter_list(one(outputs), inputs.empty() ? blocks : one_list(inputs),
                             opts.rootRank);
    });
}

Backend::WorkPtr Backend::alltoall(List& outputs, List& inputs, const c10d::AllToAllOptions& opts) {
    return collective({OpType::ALLTOALL, "all_to_all", inputs, outputs}, opts,
                      [&](Planner planner) { planner.alltoall_list(outputs, inputs); });
}

Backend::WorkPtr Backend::alltoall_base(Tensor& output, Tensor& input,
                                        std::vector<int64_t>& output_rows,
                                        std::vector<int64_t>& input_rows,
                                        const c10d::AllToAllOptions& opts) {
    return collective(
        {OpType::ALLTOALL_BASE, "all_to_all", input, output}, opts,
        [&](Planner planner) { planner.alltoall(output, input, output_rows, input_rows); });
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
    return collective({OpType::BARRIER, "barrier", {}, {}}, opts,
                      [](Planner planner) { planner.plan.steps.push_back({OUTRIGGER_BARRIER}); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool) {
    c10d::BarrierOptions blocking = opts;
    blocking.asyncOp = false;
    // Here 0 is no time at all.
    if (opts.timeout.count() == 0) blocking.timeout = Milliseconds(1);
    try {
        barrier(blocking)->wait();
    } catch (const Failure& failure) {
        if (getError() != c10d::ErrorType::TIMEOUT) throw;
        // The words that scripts written for Gloo look for.
        throw Failure(
            c10::str(failure.msg(), ". Rank ", group_->ranks[rank_],
                     " timed out in monitoredBarrier. Rank", failure.ranks.size() == 1 ? " " : "s ",
                     c10::Join(", ", failure.ranks), " failed to pass monitoredBarrier"),
            failure.ranks);
    }
}

Backend::WorkPtr Backend::transfer(const Shown& shown, Step step) {
    Group& group = open_group();
    auto call = std::make_shared<Call>(group_);
    bool is_send = step.collective == OUTRIGGER_SEND, has_peer = !(step.flags & OUTRIGGER_FROM_ANY);
    try {
        PlainOperators plain;
        if (has_peer) Planner{call->plan, rank_, size_}.checked(step.root);
        const Tensor& tensor =
            call->results.emplace_back(one(is_send ? shown.inputs : shown.outputs));
        call->plan.in_place(step, is_send ? read(tensor) : call->plan.write(tensor));
    } catch (const std::exception&) {
        refuse(group_, step);
        throw;
    }
    mark_written(call->plan);
    call->is_transfer = true;
    if (has_peer && !is_send) call->source = step.root;
    call->event = ProfilerEvent::begin(group, shown.name, shown.inputs, shown.outputs);
    has_peer&& step.root == rank_ ? group.loopback.post(call) : call->submit(false);
    return c10::make_intrusive<Work>(std::move(call), shown.type);
}

Backend::WorkPtr Backend::send(List& tensors, int peer, int tag) {
    return transfer({OpType::SEND, "send", tensors, {}},
                    {.collective = OUTRIGGER_SEND, .root = peer, .tag = tag});
}

Backend::WorkPtr Backend::recv(List& tensors, int peer, int tag) {
    return transfer({OpType::RECV, "recv", {}, tensors},
                    {.collective = OUTRIGGER_RECEIVE, .root = peer, .tag = tag});
}

Backend::WorkPtr Backend::recvAnysource(List& tensors, int tag) {
    return transfer({OpType::RECVANYSOURCE, "recvAnySource", {}, tensors},
                    {.collective = OUTRIGGER_RECEIVE, .tag = tag, .flags = OUTRIGGER_FROM_ANY});
}

}  // namespace outrigger
