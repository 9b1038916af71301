// Turns each of PyTorch's collectives into steps.
#pragma once

#include "plan.h"
#include "types.h"

namespace outrigger {

// Adds one rank's steps to a plan. It chooses between steps only by what all ranks know.
struct Planner {
    Plan& plan;
    int64_t rank, size;

    // All the tensors of all the ranks are reduced together, and each gets the result.
    void allreduce(Tensors tensors, const c10d::ReduceOp& op);
    // Each tensor is reduced by itself.
    void allreduce_each(Tensors tensors, const c10d::ReduceOp& op);
    void reduce(const Tensor& tensor, const c10d::ReduceOp& op, int64_t root);
    // From the root's tensor at `index`, to all the others.
    void broadcast(Tensors tensors, int64_t root, int64_t index);

    // With all the ranks' blocks in one tensor.
    void allgather(const Tensor& output, const Tensor& input);
    void reduce_scatter(const Tensor& output, const Tensor& input, const c10d::ReduceOp& op);
    void gather(const Tensor& output, const Tensor& input, int64_t root);
    void alltoall(const Tensor& output, const Tensor& input, at::IntArrayRef output_rows,
                  at::IntArrayRef input_rows);

    // With a tensor for each rank.
    void allgather_list(Tensors outputs, const Tensor& input);
    void reduce_scatter_list(const Tensor& output, Tensors inputs, const c10d::ReduceOp& op);
    void gather_list(Tensors outputs, const Tensor& input, int64_t root);
    void scatter_list(const Tensor& output, Tensors inputs, int64_t root);
    void alltoall_list(Tensors outputs, Tensors inputs);

    // Returns `other`, if it is a rank of the group.
    int64_t checked(int64_t other) const;

private:
    bool packs(size_t bytes) const;
    Counts only(int64_t other, size_t count) const;
    bool is_own_block(const Tensor& block, const Tensor& whole) const;
    Counts split(const char* name, const Tensor& tensor, at::IntArrayRef rows) const;
    void check_whole(const char* name, const Tensor& whole, const Tensor& block) const;
    void check_list(const char* name, Tensors blocks, const Tensor& own, bool are_even) const;
};

}  // namespace outrigger
