#!/usr/bin/env python3
"""Shows that every collective gives Open MPI's results on the same random inputs."""

import argparse
import random
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from commands import Failure, run, run_main
from peers import OPEN_MPI, PEERS, Placement

# With their codes in the array module. MPI has no half-precision type.
INTEGERS = dict(
    zip(["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"], "bhiqBHIQ", strict=True)
)
TYPES = INTEGERS | {"f32": "f", "f64": "d"}
EPSILON = {"f32": 2.0**-23, "f64": 2.0**-52}
ARITHMETIC = ["sum", "prod", "min", "max", "avg"]
LOGIC = ["band", "bor", "bxor", "land", "lor", "lxor"]
REDUCTIONS = ["allreduce", "reduce", "reduce_scatter", "reduce_scatterv"]
MOVES = ["broadcast", "barrier", "sendrecv", "allgather", "alltoall", "gather", "scatter"]
MOVES += ["allgatherv", "alltoallv", "gatherv", "scatterv"]
LARGE = 40_009
LARGEST_FLOAT = 1.5


@dataclass(frozen=True)
class Call:
    collective: str
    dtype: str
    op: str
    root: int
    counts: list[list[int]]
    """What each rank has for each other. All but alltoallv use only the first row."""

    def blocks(self, rank: int) -> tuple[list[int], list[int]]:
        """The counts of the blocks of the input, and of the output."""
        if self.collective == "alltoallv":
            return self.counts[rank], [row[rank] for row in self.counts]
        return self.counts[0], self.counts[0]

    def lengths(self, rank: int) -> tuple[int, int]:
        """The counts of the whole input and output."""
        sent, received = self.blocks(rank)
        own, is_root = sent[rank], rank == self.root
        return {
            "barrier": (0, 0),
            "reduce": (own, own * is_root),
            "allgather": (own, sum(received)),
            "gather": (own, sum(received) * is_root),
            "reduce_scatter": (sum(sent), own),
            "scatter": (sum(sent) * is_root, own),
            "alltoall": (sum(sent), sum(received)),
        }.get(self.collective.removesuffix("v"), (own, own))

    def line(self, rank: int) -> str:
        sent, received = self.blocks(rank)
        numbers = [self.root, *self.lengths(rank), *sent, *received]
        return " ".join([self.collective, self.dtype, self.op, *map(str, numbers)]) + "\n"


def plan(ranks: int, chance: random.Random) -> Iterator[Call]:
    def call(collective: str, dtype: str, op: str, most: int) -> Call:
        is_uneven = collective.endswith("v") and collective != "sendrecv"
        choices = [0, most // 3, most, most] if is_uneven else [most]
        counts = [chance.choices(choices, k=ranks) for _ in range(ranks)]
        return Call(collective, dtype, op, chance.randrange(ranks), counts)

    for collective in REDUCTIONS:
        for dtype in TYPES:
            for op in ARITHMETIC + (LOGIC if dtype in INTEGERS else []):
                yield call(collective, dtype, op, 67)
    for collective in REDUCTIONS + MOVES:
        for dtype, most in (("u8", 1), ("i16", 1021), ("f32", LARGE), ("i64", LARGE)):
            yield call(collective, dtype, "sum", most)


def values(dtype: str, count: int, chance: random.Random) -> bytes:
    """A third of the integers are zero, or the logical operators would have little to do."""
    if dtype not in INTEGERS:
        floats = [chance.uniform(-LARGEST_FLOAT, LARGEST_FLOAT) for _ in range(count)]
        return array(TYPES[dtype], floats).tobytes()
    elements = array(TYPES[dtype])
    elements.frombytes(chance.randbytes(count * elements.itemsize))
    for index in chance.sample(range(100), 33):
        elements[index] = 0
    return elements.tobytes()


def agrees(call: Call, ours: bytes, theirs: bytes) -> bool:
    """Only a float sum, product or average may differ, by what another order could round."""
    may_round = call.collective in REDUCTIONS and call.op in ("sum", "prod", "avg")
    if len(ours) != len(theirs) or call.dtype in INTEGERS or not may_round:
        return ours == theirs
    ranks, code = len(call.counts), TYPES[call.dtype]
    slack = ranks * EPSILON[call.dtype]
    return all(
        abs(a - b) <= slack * (abs(b) if call.op == "prod" else ranks * LARGEST_FLOAT)
        for a, b in zip(array(code, ours), array(code, theirs), strict=True)
    )


def compare(calls: list[Call], ours: Path, theirs: Path) -> None:
    for rank in range(len(calls[0].counts)):
        name = f"results.{rank}"
        with (ours / name).open("rb") as our_file, (theirs / name).open("rb") as their_file:
            for call in calls:
                length = call.lengths(rank)[1] * array(TYPES[call.dtype]).itemsize
                expected = their_file.read(length)
                if len(expected) != length or not agrees(call, our_file.read(length), expected):
                    raise Failure(f"{ours.name}: rank {rank} differs in {call.line(rank).strip()}")


def check(ranks: int, outrigger: Path, replay: Path, mpi_replay: Path, directory: Path) -> None:
    chance = random.Random(ranks)
    calls = list(plan(ranks, chance))
    for rank in range(ranks):
        (directory / f"calls.{rank}").write_text("".join(call.line(rank) for call in calls))
        for dtype in TYPES:
            count = max(call.lengths(rank)[0] for call in calls if call.dtype == dtype)
            (directory / f"{dtype}.{rank}").write_bytes(values(dtype, count, chance))

    theirs = directory / "Open MPI"
    theirs.mkdir()
    # Its AVX operators saturate 8-bit and 16-bit sums, where its plain ones wrap.
    plain = {"OMPI_MCA_op": "^avx"}
    PEERS["openmpi"].launch(Placement(ranks), [mpi_replay, directory, theirs], plain)
    for place, flags in (("on the host", []), ("offloaded", ["--dpu"])):
        ours = directory / place
        ours.mkdir()
        launch = [str(outrigger), "run", "-n", str(ranks), *flags, "--"]
        run([*launch, replay, directory, ours], {"OUTRIGGER_OFFLOAD_THRESHOLD": "0"})
        compare(calls, ours, theirs)
        print(f"{ranks} ranks, {place}: {len(calls)} calls agree with Open MPI")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outrigger", type=Path, help="the command")
    parser.add_argument("replay", type=Path, help="cli/examples/replay.rs, built")
    options = parser.parse_args()
    mpi_replay = OPEN_MPI.build("mpi_replay")
    for ranks in (2, 3, 4):
        with tempfile.TemporaryDirectory() as directory:
            check(ranks, options.outrigger, options.replay, mpi_replay, Path(directory))


if __name__ == "__main__":
    run_main(main)
