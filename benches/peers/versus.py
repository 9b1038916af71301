"""The cases that set Outrigger against the peers."""

from dataclasses import dataclass
from statistics import geometric_mean

from commands import Failure
from markdown import figure, size, table
from peers import Placement
from rounds import BARE, OURS, Bench

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]


@dataclass(frozen=True)
class Case:
    collective: str
    ranks: int = 2
    memory: str = "private"
    tcp: bool = False


CASES = {
    "private": Case("allreduce"),
    "allreduce": Case("allreduce", memory="pool"),
    "tcp": Case("allreduce", tcp=True),
    "allgather": Case("allgather"),
    "reduce_scatter": Case("reduce_scatter"),
    "broadcast": Case("broadcast"),
    "alltoall": Case("alltoall"),
    "4-ranks": Case("allreduce", ranks=4),
    "8-ranks": Case("allreduce", ranks=8),
}


@dataclass(frozen=True)
class Outcome:
    title: str
    sizes: list[int]
    times: dict[str, list[float]]
    """Each contestant's microseconds at each size."""

    @property
    def peers(self) -> dict[str, list[float]]:
        return {name: times for name, times in self.times.items() if name not in (OURS, BARE)}

    def ratios(self, name: str = OURS) -> list[float]:
        """The fastest peer's time over that of `name`, at each size."""
        columns = zip(self.times[name], *self.peers.values(), strict=True)
        return [min(theirs) / own for own, *theirs in columns]

    def details(self) -> str:
        rows = [[name, *map(figure, times)] for name, times in self.times.items()]
        rows.append(["**Ratio**", *(f"**{ratio:.2f}**" for ratio in self.ratios())])
        return f"### {self.title}\n\n{table(['µs', *map(size, self.sizes)], rows)}"


def measure(bench: Bench, case: Case) -> tuple[Outcome, Outcome]:
    """The times of the call, and of the whole step."""
    placement = Placement(len(bench.hosts) or case.ranks, case.tcp, bench.hosts)
    sizes = bench.sizes or SIZES
    path = "TCP" if case.tcp else "best transport" if bench.hosts else "shared memory"
    title = f"{case.collective}, {placement.ranks} ranks, {path}, {case.memory} buffers"
    ours = bench.ours_in_c(case.collective, placement, sizes, case.memory)
    peers = bench.peers(case.collective, placement, sizes, case.memory)
    bare = bench.bare(case.collective, placement, sizes, case.memory)
    results = bench.race(title, {OURS: ours, **peers, **bare})
    if results.keys().isdisjoint(peers):
        raise Failure(f"{title}: no peer ran")
    call, step = (
        {name: [row[key] for row in rows] for name, rows in results.items()}
        for key in ("time_us", "step_us")
    )
    return Outcome(title, sizes, call), Outcome(f"{title}, whole step", sizes, step)


def summary(outcomes: list[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        ratios = [*outcome.ratios(), geometric_mean(outcome.ratios())]
        bare = f"{geometric_mean(outcome.ratios(BARE)):.2f}" if BARE in outcome.times else ""
        rows.append([outcome.title, *(f"{ratio:.2f}" for ratio in ratios), bare])
    return table(["Ratio", *map(size, outcomes[0].sizes), "Geometric mean", "A bare loop's"], rows)
