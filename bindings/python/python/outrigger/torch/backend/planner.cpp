#include "planner.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace outrigger {
namespace {

// A step takes all the blocks in one piece of memory, which a list of tensors is not. So a list
// takes a step for each of its tensors, unless that costs more than to copy them together: when
// they are smaller than this on average, or there are more than this many.
constexpr size_t PACKED_BYTES = 32 << 10;
constexpr int64_t MOST_ROUNDS = 32;

void check_types(const Tensor& one, Tensors others) {
    check(one);
    for (const Tensor& other : others) {
        check(other);
        TORCH_CHECK_VALUE(other.dtype() == one.dtype(),
                          "a call's tensors have different types: ", one.scalar_type(), ", ",
                          other.scalar_type());
    }
}

void check_alike(Tensors tensors) {
    TORCH_CHECK_VALUE(!tensors.empty(), "this call takes at least one tensor");
    if (tensors.size() > 1) check_types(tensors[0], tensors);
    for (const Tensor& tensor : tensors.slice(1))
        TORCH_CHECK_VALUE(tensor.sizes() == tensors[0].sizes(),
                          "a call's tensors have different shapes: ", tensors[0].sizes(), ", ",
                          tensor.sizes());
}

Counts counts_of(Tensors tensors) {
    Counts counts;
    for (const Tensor& tensor : tensors) counts.push_back(count_of(tensor));
    return counts;
}

bool are_equal(const Counts& counts) {
    return std::equal(counts.begin() + 1, counts.end(), counts.begin());
}

size_t bytes_of(Tensors tensors) {
    size_t bytes = 0;
    for (const Tensor& tensor : tensors) bytes += tensor.nbytes();
    return bytes;
}

Tensor none(const Tensor& like) {
    return like.new_empty({0});
}

std::vector<Tensor> write_each(Plan& plan, Tensors outputs) {
    std::vector<Tensor> targets;
    for (const Tensor& output : outputs) targets.push_back(plan.write(output));
    return targets;
}

// `source`, or a copy of it if an earlier step of the plan might overwrite it.
Tensor apart(const Tensor& source, Tensors targets) {
    auto is_in_the_way = [&](const Tensor& target) { return overlap(source, target); };
    return std::any_of(targets.begin(), targets.end(), is_in_the_way) ? source.clone() : source;
}

// The memory of some dense tensors, which do not overlap.
class Footprint {
public:
    // Returns false, and adds nothing, if `dense` overlaps one of them.
    bool add(const Tensor& dense) {
        if (dense.numel() == 0) return true;
        auto start = reinterpret_cast<uintptr_t>(dense.const_data_ptr());
        auto next = starts_by_end_.upper_bound(start);
        if (next != starts_by_end_.end() && next->second < start + dense.nbytes()) return false;
        starts_by_end_.emplace(start + dense.nbytes(), start);
        return true;
    }

private:
    std::map<uintptr_t, uintptr_t> starts_by_end_;
};

}  // namespace

void Planner::allreduce(Tensors tensors, const c10d::ReduceOp& op) {
    check_alike(tensors);
    if (tensors.size() == 1) return allreduce_each(tensors, op);
    Reduction reduction(tensors[0].scalar_type(), op);
    Tensor total = read_all(tensors[0]).view(tensors[0].sizes());
    for (const Tensor& other : tensors.slice(1)) reduction.combine(total, other);
    for (const Tensor& tensor : tensors) plan.copy_later(tensor, total);
    allreduce_each(total, op);
}

void Planner::allreduce_each(Tensors tensors, const c10d::ReduceOp& op) {
    std::vector<std::pair<Tensor, Tensor>> scaled;
    Footprint reduced;
    for (const Tensor& tensor : tensors) {
        Reduction reduction(tensor.scalar_type(), op);
        Tensor dense = plan.update(tensor);
        // Tied weights are listed twice, and must be reduced once.
        if (tensors.size() > 1 && !reduced.add(dense))
            plan.copy_later(tensor, dense = dense.clone());
        plan.in_place({OUTRIGGER_ALLREDUCE, reduction.op}, dense);
        if (reduction.factor.defined()) scaled.emplace_back(dense, reduction.factor);
    }
    // Last, so that a refused call leaves its tensors as they were.
    for (auto& [dense, factor] : scaled) dense.mul_(factor);
}

void Planner::reduce(const Tensor& tensor, const c10d::ReduceOp& op, int64_t root) {
    Reduction reduction(tensor.scalar_type(), op);
    Step step{OUTRIGGER_REDUCE, reduction.op, checked(root)};
    if (rank != root)
        plan.in_place(step, reduction.scaled(read(tensor)));
    else if (reduction.factor.defined())
        plan.between(step, reduction.scaled(read(tensor)), plan.write(tensor));
    else
        plan.in_place(step, plan.update(tensor));
}

void Planner::broadcast(Tensors tensors, int64_t root, int64_t index) {
    check_alike(tensors);
    TORCH_CHECK_VALUE(static_cast<size_t>(index) < tensors.size(), "there is no tensor ", index);
    const Tensor& first = tensors[index];
    Tensor dense = rank == checked(root) ? read(first) : plan.write(first);
    plan.in_place({.collective = OUTRIGGER_BROADCAST, .root = root}, dense);
    for (const Tensor& tensor : tensors)
        if (&tensor != &first) plan.copy_later(tensor, dense.view(first.sizes()));
}

void Planner::allgather(const Tensor& output, const Tensor& input) {
    check_whole("output", output, input);
    Tensor source = read(input), target = plan.write(output);
    if (is_own_block(source, target))
        plan.in_place({OUTRIGGER_ALLGATHER}, target);
    else
        plan.between({OUTRIGGER_ALLGATHER}, source, target);
}

void Planner::reduce_scatter(const Tensor& output, const Tensor& input, const c10d::ReduceOp& op) {
    check_whole("input", input, output);
    Reduction reduction(output.scalar_type(), op);
    Tensor source = reduction.scaled(read(input)), target = plan.write(output);
    if (is_own_block(target, source))
        plan.in_place({OUTRIGGER_REDUCE_SCATTER, reduction.op}, source);
    else
        plan.between({OUTRIGGER_REDUCE_SCATTER, reduction.op}, source, target);
}

void Planner::gather(const Tensor& output, const Tensor& input, int64_t root) {
    Tensor source = read(input);
    if (rank == checked(root)) check_whole("output", output, input);
    plan.between({.collective = OUTRIGGER_GATHER, .root = root}, source,
                 rank == root ? plan.write(output) : none(source));
}

void Planner::alltoall(const Tensor& output, const Tensor& input, at::IntArrayRef output_rows,
                       at::IntArrayRef input_rows) {
    check_types(input, output);
    Step step{.collective = OUTRIGGER_ALLTOALL, .inputs = split("input", input, input_rows)};
    if (!output_rows.empty() || !input_rows.empty()) {
        step.collective = OUTRIGGER_ALLTOALLV;
        step.outputs = split("output", output, output_rows);
    }
    plan.between(std::move(step), read(input), plan.write(output));
}

void Planner::allgather_list(Tensors outputs, const Tensor& input) {
    check_list("output", outputs, input, false);
    Tensor source = read(input);
    Counts counts = counts_of(outputs);
    if (packs(bytes_of(outputs))) {
        auto collective = are_equal(counts) ? OUTRIGGER_ALLGATHER : OUTRIGGER_ALLGATHERV;
        return plan.between({.collective = collective, .outputs = counts}, source,
                            plan.write_all(outputs));
    }
    std::vector<Tensor> targets = write_each(plan, outputs);
    for (int64_t other = 0; other < size; other++)
        if (other != rank) source = apart(source, targets[other]);
    for (int64_t other = 0; other < size; other++) {
        Step step{.collective = OUTRIGGER_ALLGATHERV, .outputs = only(other, counts[other])};
        if (other == rank && source.data_ptr() == targets[rank].data_ptr())
            plan.in_place(step, targets[rank]);
        else
            plan.between(step, other == rank ? source : none(source), targets[other]);
    }
}

void Planner::reduce_scatter_list(const Tensor& output, Tensors inputs, const c10d::ReduceOp& op) {
    check_list("input", inputs, output, false);
    Reduction reduction(output.scalar_type(), op);
    Tensor target = plan.write(output);
    if (packs(bytes_of(inputs))) {
        Counts counts = counts_of(inputs);
        auto collective = are_equal(counts) ? OUTRIGGER_REDUCE_SCATTER : OUTRIGGER_REDUCE_SCATTERV;
        return plan.between({.collective = collective, .op = reduction.op, .inputs = counts},
                            reduction.scaled(read_all(inputs)), target);
    }
    for (int64_t other = 0; other < size; other++) {
        Step step{OUTRIGGER_REDUCE, reduction.op, other};
        Tensor source = reduction.scaled(read(inputs[other]));
        if (other == rank && source.data_ptr() == target.data_ptr())
            plan.in_place(step, target);
        else
            plan.between(step, apart(source, target), other == rank ? target : none(target));
    }
}

void Planner::gather_list(Tensors outputs, const Tensor& input, int64_t root) {
    Tensor source = read(input);
    bool is_root = rank == checked(root);
    if (is_root) check_list("output", outputs, input, true);
    if (packs(input.nbytes() * size))
        return plan.between({.collective = OUTRIGGER_GATHER, .root = root}, source,
                            is_root ? plan.write_all(outputs) : none(source));
    std::vector<Tensor> targets = write_each(plan, is_root ? outputs : Tensors());
    source = apart(source, targets);
    for (int64_t other = 0; other < size; other++)
        plan.between({.collective = OUTRIGGER_GATHERV,
                      .root = root,
                      .outputs = only(other, count_of(input))},
                     other == rank ? source : none(source),
                     is_root ? targets[other] : none(source));
}

void Planner::scatter_list(const Tensor& output, Tensors inputs, int64_t root) {
    Tensor target = plan.write(output);
    bool is_root = rank == checked(root);
    if (is_root) check_list("input", inputs, output, true);
    if (packs(output.nbytes() * size))
        return plan.between({.collective = OUTRIGGER_SCATTER, .root = root},
                            is_root ? read_all(inputs) : none(target), target);
    for (int64_t other = 0; other < size; other++)
        plan.between({.collective = OUTRIGGER_SCATTERV,
                      .root = root,
                      .inputs = only(other, count_of(output))},
                     is_root ? apart(read(inputs[other]), target) : none(target),
                     other == rank ? target : none(target));
}

void Planner::alltoall_list(Tensors outputs, Tensors inputs) {
    TORCH_CHECK_VALUE(std::ssize(inputs) == size, "the input list has ", inputs.size(),
                      " tensors for ", size, " ranks");
    check_list("output", outputs, inputs[rank], false);
    check_types(outputs[0], inputs);
    Counts sent = counts_of(inputs), received = counts_of(outputs);
    // No rank knows the sizes of the others' tensors.
    if (size > MOST_ROUNDS)
        return plan.between(
            {.collective = OUTRIGGER_ALLTOALLV, .inputs = sent, .outputs = received},
            read_all(inputs), plan.write_all(outputs));
    std::vector<Tensor> targets = write_each(plan, outputs);
    for (int64_t shift = 0; shift < size; shift++) {
        int64_t to = (rank + shift) % size, from = (rank + size - shift) % size;
        plan.between({.collective = OUTRIGGER_ALLTOALLV,
                      .inputs = only(to, sent[to]),
                      .outputs = only(from, received[from])},
                     apart(read(inputs[to]), targets), targets[from]);
    }
}

int64_t Planner::checked(int64_t other) const {
    TORCH_CHECK_VALUE(other >= 0 && other < size, "there is no rank ", other, " in a group of ",
                      size);
    return other;
}

bool Planner::packs(size_t bytes) const {
    return size > MOST_ROUNDS || bytes < PACKED_BYTES * size;
}

Counts Planner::only(int64_t other, size_t count) const {
    Counts counts(size);
    counts[other] = count;
    return counts;
}

bool Planner::is_own_block(const Tensor& block, const Tensor& whole) const {
    return block.numel() > 0 &&
           block.data_ptr() == static_cast<char*>(whole.data_ptr()) + rank * block.nbytes();
}

// The count of each rank's block, given its rows. With none, all have the same.
Counts Planner::split(const char* name, const Tensor& tensor, at::IntArrayRef rows) const {
    int64_t total = tensor.dim() ? tensor.size(0) : 1;
    size_t row = count_of(tensor) / std::max<int64_t>(total, 1);
    if (rows.empty()) {
        TORCH_CHECK_VALUE(total % size == 0, "the ", name, "'s ", total,
                          " rows do not divide among ", size, " ranks");
        return Counts(size, total / size * row);
    }
    auto fits = [&](int64_t count) { return count >= 0 && count <= total; };
    TORCH_CHECK_VALUE(std::ssize(rows) == size && std::all_of(rows.begin(), rows.end(), fits) &&
                          std::accumulate(rows.begin(), rows.end(), int64_t{0}) == total,
                      rows, " does not split ", total, " ", name, " rows among ", size, " ranks");
    Counts counts;
    for (int64_t count : rows) counts.push_back(count * row);
    return counts;
}

void Planner::check_whole(const char* name, const Tensor& whole, const Tensor& block) const {
    check_types(block, whole);
    TORCH_CHECK_VALUE(whole.numel() == size * block.numel(), "the ", name, " has ", whole.numel(),
                      " elements, but ", size, " ranks of ", block.numel(), " need ",
                      size * block.numel());
}

// This rank's block, or every block if they `are_even`, must have as many elements as `own`.
void Planner::check_list(const char* name, Tensors blocks, const Tensor& own, bool are_even) const {
    TORCH_CHECK_VALUE(std::ssize(blocks) == size, "the ", name, " list has ", blocks.size(),
                      " tensors for ", size, " ranks");
    check_types(own, blocks);
    for (int64_t index = 0; index < size; index++)
        TORCH_CHECK_VALUE((!are_even && index != rank) || blocks[index].numel() == own.numel(),
                          "tensor ", index, " of the ", name, " list has ", blocks[index].numel(),
                          " elements, not ", own.numel());
}

}  // namespace outrigger
