"""The rows of scale.py. Each measures over one transport, and returns its figures."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from commands import Failure, run
from itself import MIB
from load import busy_cores, first_cores
from markdown import figure, size
from peers import OPEN_MPI, PEERS, Placement
from rounds import OURS, Bench, Contestant, Row, objects

PEER = PEERS["openmpi"]
SIZES = [8, 64 << 10, 16 * MIB]
LARGE = SIZES[-1]
DESCRIPTOR_LIMIT = 1024
ALLTOALL_BLOCK = 1024


@dataclass(frozen=True)
class Figure:
    title: str
    value: float
    most: float
    """The largest value that meets the requirement."""
    detail: str = ""


def ratio(title: str, time_us: float, baseline_us: float, most: float) -> Figure:
    detail = f"{figure(time_us)} / {figure(baseline_us)} µs"
    return Figure(title, time_us / baseline_us, most, detail)


@dataclass(frozen=True)
class Trial:
    """One transport's turn at a row."""

    bench: Bench
    rank_program: Path
    transport: str
    is_quick: bool

    def count(self, full: int, quick: int) -> int:
        return quick if self.is_quick else full

    def placement(self, ranks: int) -> Placement:
        return Placement(ranks, tcp=self.transport == "tcp")

    def job(self, ranks: int, *arguments: str | int, dpu: bool = False) -> Contestant:
        launcher = [str(self.bench.binary), "run", "-n", str(ranks), *["--dpu"] * dpu, "--"]
        command = [*launcher, str(self.rank_program), *map(str, arguments)]
        return lambda: objects(run(command, {"OUTRIGGER_TRANSPORT": self.transport}))

    def allreduce(self, sizes: list[int], *flags: str) -> Contestant:
        placement = self.placement(2)
        return self.bench.ours(
            "allreduce", placement, sizes, *flags, OUTRIGGER_TRANSPORT=self.transport
        )

    def median(self, title: str, job: Contestant) -> Row:
        return self.bench.race(title, {OURS: job})[OURS][0]

    def against_peer(
        self, title: str, ours: Contestant, peer: Contestant
    ) -> tuple[list[Row], list[Row]]:
        results = self.bench.race(title, {OURS: ours, PEER.title: peer})
        if PEER.title not in results:
            raise Failure(self.bench.left_out[-1])
        return results[OURS], results[PEER.title]


def live(trial: Trial) -> list[Figure]:
    count = trial.count(1000, 100)
    [row] = trial.job(4, "live", count, DESCRIPTOR_LIMIT)()
    return [
        Figure(f"Descriptors for each of {count:,} communicators", row["descriptors"], 0),
        Figure("Threads for each", row["threads"], 0),
        Figure("Resident KiB for each", row["kib"], 64),
    ]


def on_one_core(trial: Trial, title: str, job: Contestant) -> Row:
    """For a job's last time over its first. They are seconds apart, in which the machine may move
    two cores further apart, or the ranks between them. That alone can double a time."""
    with first_cores(1):
        return trial.median(title, job)


def splits(trial: Trial) -> list[Figure]:
    count, ranks = trial.count(10_000, 1000), 4
    command = [str(OPEN_MPI.build("mpi_split")), str(count)]
    [ours], [peer] = trial.against_peer(
        "splits",
        trial.job(ranks, "splits", count),
        lambda: objects(PEER.launch(trial.placement(ranks), command)),
    )
    ends = on_one_core(trial, "splits", trial.job(ranks, "splits", count))
    title = f"{count:,} splits and destroys: the last {count // 10:,} over the first"
    return [
        ratio(title, ends["last_us"], ends["first_us"], 1.25),
        ratio(f"A split and destroy over {PEER.title}'s", ours["time_us"], peer["time_us"], 3),
    ]


def offloaded(trial: Trial) -> list[Figure]:
    count = trial.count(200, 20)
    row = on_one_core(trial, "offloaded", trial.job(2, "offloaded", count, LARGE, dpu=True))
    title = f"{count} offloaded communicators, {size(LARGE)}: the last over the first"
    return [ratio(title, row["last_us"], row["first_us"], 1.25)]


def allreduce_against_peer(trial: Trial, title: str, program: Path) -> list[Figure]:
    bench = replace(trial.bench, programs={"openmpi": program})
    sizes = SIZES[: trial.count(len(SIZES), 1)]
    [contestant] = bench.peers("allreduce", trial.placement(2), sizes, "pool").values()
    ours, peer = trial.against_peer(title, trial.allreduce(sizes), contestant)
    return [
        ratio(f"{title}, {size(count)}: over {PEER.title}", own["time_us"], other["time_us"], 1)
        for count, own, other in zip(sizes, ours, peer, strict=True)
    ]


def busy(trial: Trial) -> list[Figure]:
    program = OPEN_MPI.build("peer_perf")
    with busy_cores():
        return allreduce_against_peer(trial, "Busy cores", program)


def busy_offloaded(trial: Trial) -> list[Figure]:
    return [*offloaded_under_load(trial, "private"), *offloaded_under_load(trial, "pool")]


def offloaded_under_load(trial: Trial, memory: str) -> list[Figure]:
    job = trial.allreduce([LARGE], "--dpu", "--memory", memory)

    def under_load() -> list[Row]:
        with busy_cores():
            return job()

    [loaded], [idle] = trial.bench.race("Offloaded", {"busy": under_load, "idle": job}).values()
    if not (loaded["offloaded"] and idle["offloaded"]):
        raise Failure("the calls were not offloaded")
    title = f"Busy cores, {size(LARGE)} of {memory} memory offloaded: over idle cores"
    return [
        ratio(title, loaded["time_us"], idle["time_us"], 3),
        ratio("The same for a whole step", loaded["step_us"], idle["step_us"], 3),
    ]


def one_core(trial: Trial) -> list[Figure]:
    program = OPEN_MPI.build("peer_perf")
    with first_cores(1):
        return allreduce_against_peer(trial, "Two ranks on one core", program)


def in_flight(trial: Trial) -> list[Figure]:
    few, many = 1000, trial.count(100_000, 10_000)
    row = trial.median("in-flight", trial.job(2, "in-flight", few, many))
    title = f"A receive and send with {many:,} in flight, over {few:,}"
    return [ratio(title, row["many_us"], row["few_us"], 2)]


def idle_links(trial: Trial) -> list[Figure]:
    links, exchanges = trial.count(250, 30), trial.count(10_000, 1000)
    row = trial.median("idle-links", trial.job(2 + links, "idle-links", exchanges))
    before, after = row["links_before"], row["links_after"]
    if after != links:
        raise Failure(f"rank 0 had {after:g} idle links, not {links}")
    title = f"An 8 B exchange with {links} idle links, over {before:g}"
    return [ratio(title, row["after_us"], row["before_us"], 1.2)]


def alltoall(trial: Trial) -> list[Figure]:
    ranks = trial.count(64, 16)
    [fewer], [more] = (trial.job(n, "alltoall", ALLTOALL_BLOCK)() for n in (ranks, 2 * ranks))
    return [
        Figure(f"MiB of {ranks} ranks after an alltoall", fewer["pss_kib"] / 1024, 256),
        Figure(f"Seconds for the first alltoall of {2 * ranks} ranks", more["time_us"] / 1e6, 2),
    ]


def start(trial: Trial) -> list[Figure]:
    ranks, started = trial.count(1024, 64), time.monotonic()
    trial.job(ranks, "start")()
    title = f"Seconds for {ranks:,} ranks to start, allreduce and end"
    return [Figure(title, time.monotonic() - started, 20)]


def address_table(trial: Trial) -> list[Figure]:
    ranks = 16_384
    [row] = trial.job(1, "address_table", ranks)()
    return [Figure(f"Most MB that one of {ranks:,} ranks sends to start", row["bytes"] / 1e6, 20)]


Measure = Callable[[Trial], list[Figure]]

ROWS: dict[str, Measure] = {
    row.__name__.replace("_", "-"): row
    for row in (
        live,
        splits,
        offloaded,
        busy,
        busy_offloaded,
        one_core,
        in_flight,
        idle_links,
        alltoall,
        start,
        address_table,
    )
}
