"""The cases that set Outrigger against the peers."""

import statistics
from dataclasses import dataclass

from commands import Failure
from markdown import at_least, figure, size, table
from peers import Placement
from rounds import OURS, Bench

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]


@dataclass(frozen=True)
class Case:
    collective: str
    mean_target: float
    worst_target: float
    ranks: int = 2
    memory: str = "pool"
    tcp: bool = False


CASES = {
    "allreduce": Case("allreduce", 2.2, 1.3),
    "private": Case("allreduce", 1.4, 0.9, memory="private"),
    "tcp": Case("allreduce", 1.25, 0.95, tcp=True),
    "allgather": Case("allgather", 1.5, 0.95),
    "reduce_scatter": Case("reduce_scatter", 1.5, 0.95),
    "broadcast": Case("broadcast", 1.5, 0.95),
    "alltoall": Case("alltoall", 1.5, 0.95),
    "4-ranks": Case("allreduce", 1.5, 0.95, ranks=4),
    "8-ranks": Case("allreduce", 1.5, 0.95, ranks=8),
}


@dataclass(frozen=True)
class Outcome:
    case: Case
    title: str
    sizes: list[int]
    times: dict[str, list[float]]
    """Each contestant's microseconds at each size."""

    @property
    def ratios(self) -> list[float]:
        """The fastest peer's time over ours, at each size."""
        peers = [times for name, times in self.times.items() if name != OURS]
        return [min(theirs) / ours for ours, *theirs in zip(self.times[OURS], *peers, strict=True)]

    def details(self) -> str:
        rows = [[name, *map(figure, times)] for name, times in self.times.items()]
        rows.append(["**Ratio**", *(f"**{ratio:.2f}**" for ratio in self.ratios)])
        return f"### {self.title}\n\n{table(['µs', *map(size, self.sizes)], rows)}"


def measure(bench: Bench, case: Case) -> Outcome:
    placement = Placement(len(bench.hosts) or case.ranks, case.tcp, bench.hosts)
    sizes = bench.sizes or SIZES
    path = "TCP" if case.tcp else "best transport" if bench.hosts else "shared memory"
    title = f"{case.collective}, {placement.ranks} ranks, {path}, {case.memory} buffers"
    ours = bench.ours(case.collective, placement, sizes, "--memory", case.memory)
    peers = bench.peers(case.collective, placement, sizes, case.memory)
    results = bench.race(title, {OURS: ours, **peers})
    if len(results) == 1:
        raise Failure(f"{title}: no peer ran")
    times = {name: [row["time_us"] for row in rows] for name, rows in results.items()}
    return Outcome(case, title, sizes, times)


def summary(outcomes: list[Outcome], with_targets: bool) -> str:
    """The targets are for one machine and the default sizes, so other runs show none."""
    target = ["Target"] if with_targets else []
    heading = ["Ratio", *map(size, outcomes[0].sizes), "Geometric mean", *target, "Worst", *target]
    rows = []
    for outcome in outcomes:
        ratios, case = outcome.ratios, outcome.case
        row = [outcome.title, *(f"{ratio:.2f}" for ratio in ratios)]
        mean = statistics.geometric_mean(ratios)
        for value, least in ((mean, case.mean_target), (min(ratios), case.worst_target)):
            row += [f"**{value:.2f}**", *([at_least(value, least)] if with_targets else [])]
        rows.append(row)
    return table(heading, rows)
