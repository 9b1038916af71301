"""Plans for the collectives in which ranks play different parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ReduceOp

from outrigger._native import Operation
from outrigger.torch._plan import Plan, check, overlap, read, read_all
from outrigger.torch._types import carrier, operator

# A call takes all the blocks in one piece of memory, which a list of tensors is not. So a list
# takes a call for each of its tensors, unless that costs more than to copy them together: when
# they are smaller than this on average, or there are more than this many.
_PACKED_BYTES = 32 << 10
_MOST_ROUNDS = 32


@dataclass(frozen=True)
class Planner:
    """Adds one rank's calls to plans. It chooses between calls only by what all ranks know."""

    rank: int
    size: int

    def reduce(self, plan: Plan, tensor: Tensor, op: ReduceOp, root: int) -> None:
        name, factor = operator(tensor.dtype, op)
        operation = Operation("reduce", name, rank=root)
        if self.rank != root:
            plan.in_place(operation, _scaled(read(tensor), factor))
        elif factor is None:
            plan.in_place(operation, plan.update(tensor))
        else:
            plan.between(operation, _scaled(read(tensor), factor), plan.write(tensor))

    def allgather(self, plan: Plan, output: Tensor, input: Tensor) -> None:
        _check_types(input, [output])
        self._check_whole("output", output, input)
        source, target = read(input), plan.write(output)
        if self._is_own_block(source, target):
            plan.in_place(Operation("allgather"), target)
        else:
            plan.between(Operation("allgather"), source, target)

    def reduce_scatter(self, plan: Plan, output: Tensor, input: Tensor, op: ReduceOp) -> None:
        _check_types(output, [input])
        self._check_whole("input", input, output)
        name, factor = operator(output.dtype, op)
        source, target = _scaled(read(input), factor), plan.write(output)
        if self._is_own_block(target, source):
            plan.in_place(Operation("reduce_scatter", name), source)
        else:
            plan.between(Operation("reduce_scatter", name), source, target)

    def gather(self, plan: Plan, output: Tensor, input: Tensor, root: int) -> None:
        source = read(input)
        if self.rank == root:
            _check_types(input, [output])
            self._check_whole("output", output, input)
        target = plan.write(output) if self.rank == root else _none(source)
        plan.between(Operation("gather", rank=root), source, target)

    def alltoall(
        self, plan: Plan, output: Tensor, input: Tensor, outputs: list[int], inputs: list[int]
    ) -> None:
        _check_types(input, [output])
        if outputs or inputs:
            inputs = self._split("input", input, inputs)
            operation = Operation(
                "alltoallv", inputs=inputs, outputs=self._split("output", output, outputs)
            )
        else:
            self._split("input", input, [])
            operation = Operation("alltoall")
        plan.between(operation, read(input), plan.write(output))

    def allgather_list(self, plan: Plan, outputs: list[Tensor], input: Tensor) -> None:
        self._check_list("output", outputs, input, self.rank)
        source, counts = read(input), _counts(outputs)
        if self._packs(sum(block.nbytes for block in outputs)):
            name = "allgather" if len(set(counts)) == 1 else "allgatherv"
            plan.between(Operation(name, outputs=counts), source, plan.write_all(outputs))
            return
        targets = [plan.write(block) for block in outputs]
        if source.data_ptr() == targets[self.rank].data_ptr():
            source = targets[self.rank]
        source = _apart(source, [target for target in targets if target is not source])
        for rank, target in enumerate(targets):
            operation = Operation("allgatherv", outputs=self._only(rank, counts[rank]))
            if source is target:
                plan.in_place(operation, target)
            else:
                plan.between(operation, source if rank == self.rank else _none(source), target)

    def reduce_scatter_list(
        self, plan: Plan, output: Tensor, inputs: list[Tensor], op: ReduceOp
    ) -> None:
        self._check_list("input", inputs, output, self.rank)
        name, factor = operator(output.dtype, op)
        target, counts = plan.write(output), _counts(inputs)
        if self._packs(sum(block.nbytes for block in inputs)):
            kind = "reduce_scatter" if len(set(counts)) == 1 else "reduce_scatterv"
            source = _scaled(read_all(inputs), factor)
            plan.between(Operation(kind, name, inputs=counts), source, target)
            return
        for rank, block in enumerate(inputs):
            operation = Operation("reduce", name, rank=rank)
            source = _scaled(read(block), factor)
            if rank == self.rank and source.data_ptr() == target.data_ptr():
                plan.in_place(operation, target)
            else:
                source = _apart(source, [target])
                plan.between(operation, source, target if rank == self.rank else _none(target))

    def gather_list(self, plan: Plan, outputs: list[Tensor], input: Tensor, root: int) -> None:
        source, is_root = read(input), self.rank == root
        if is_root:
            self._check_list("output", outputs, input, None)
        if self._packs(input.nbytes * self.size):
            target = plan.write_all(outputs) if is_root else _none(source)
            plan.between(Operation("gather", rank=root), source, target)
            return
        targets = [plan.write(block) for block in outputs] if is_root else []
        source, [count] = _apart(source, targets), _counts([input])
        for rank in range(self.size):
            plan.between(
                Operation("gatherv", rank=root, outputs=self._only(rank, count)),
                source if rank == self.rank else _none(source),
                targets[rank] if is_root else _none(source),
            )

    def scatter_list(self, plan: Plan, output: Tensor, inputs: list[Tensor], root: int) -> None:
        target, is_root = plan.write(output), self.rank == root
        if is_root:
            self._check_list("input", inputs, output, None)
        if self._packs(output.nbytes * self.size):
            source = read_all(inputs) if is_root else _none(target)
            plan.between(Operation("scatter", rank=root), source, target)
            return
        [count] = _counts([output])
        for rank in range(self.size):
            plan.between(
                Operation("scatterv", rank=root, inputs=self._only(rank, count)),
                _apart(read(inputs[rank]), [target]) if is_root else _none(target),
                target if rank == self.rank else _none(target),
            )

    def alltoall_list(self, plan: Plan, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self._check_length("input", inputs)
        self._check_list("output", outputs, inputs[self.rank], self.rank)
        _check_types(outputs[0], inputs)
        sent, received = _counts(inputs), _counts(outputs)
        # No rank knows the sizes of the others' tensors.
        if self.size > _MOST_ROUNDS:
            operation = Operation("alltoallv", inputs=sent, outputs=received)
            plan.between(operation, read_all(inputs), plan.write_all(outputs))
            return
        targets = [plan.write(block) for block in outputs]
        for shift in range(self.size):
            to, by = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            operation = Operation(
                "alltoallv", inputs=self._only(to, sent[to]), outputs=self._only(by, received[by])
            )
            plan.between(operation, _apart(read(inputs[to]), targets), targets[by])

    def _packs(self, nbytes: int) -> bool:
        return self.size > _MOST_ROUNDS or nbytes < _PACKED_BYTES * self.size

    def _only(self, rank: int, count: int) -> list[int]:
        return [count if other == rank else 0 for other in range(self.size)]

    def _is_own_block(self, block: Tensor, whole: Tensor) -> bool:
        return block.data_ptr() == whole.data_ptr() + self.rank * block.nbytes

    def _split(self, name: str, tensor: Tensor, rows: list[int]) -> list[int]:
        """The count of each rank's block, given its rows."""
        total = tensor.shape[0] if tensor.dim() else 1
        if not rows and total % self.size:
            raise ValueError(f"the {name}'s {total} rows do not divide among {self.size} ranks")
        rows = rows or [total // self.size] * self.size
        if len(rows) != self.size or sum(rows) != total or min(rows) < 0:
            raise ValueError(f"{rows} does not split {total} {name} rows among {self.size} ranks")
        row = _counts([tensor])[0] // max(total, 1)
        return [n * row for n in rows]

    def _check_whole(self, name: str, whole: Tensor, block: Tensor) -> None:
        if whole.numel() != self.size * block.numel():
            needed = f"{self.size} ranks of {block.numel()} need {self.size * block.numel()}"
            raise ValueError(f"the {name} has {whole.numel()} elements, but {needed}")

    def _check_length(self, name: str, blocks: list[Tensor]) -> None:
        if len(blocks) != self.size:
            raise ValueError(f"the {name} list has {len(blocks)} tensors for {self.size} ranks")

    def _check_list(self, name: str, blocks: list[Tensor], own: Tensor, rank: int | None) -> None:
        """The block of `rank`, or else every block, must have as many elements as `own`."""
        self._check_length(name, blocks)
        _check_types(own, blocks)
        for index in range(self.size) if rank is None else [rank]:
            if blocks[index].numel() != own.numel():
                counts = f"{blocks[index].numel()} elements, not {own.numel()}"
                raise ValueError(f"tensor {index} of the {name} list has {counts}")


def _check_types(one: Tensor, others: Sequence[Tensor]) -> None:
    check(one)
    for other in others:
        check(other)
        if other.dtype != one.dtype:
            raise ValueError(f"a call's tensors have different types: {one.dtype}, {other.dtype}")


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() * carrier(tensor.dtype)[1] for tensor in tensors]


def _none(like: Tensor) -> Tensor:
    return like.new_empty(0)


def _apart(source: Tensor, targets: Sequence[Tensor]) -> Tensor:
    """`source`, or a copy of it if an earlier call of the plan might overwrite it."""
    return source.clone() if any(overlap(source, target) for target in targets) else source


def _scaled(source: Tensor, factor: float | Tensor | None) -> Tensor:
    return source if factor is None else source.detach().clone().mul_(factor)
