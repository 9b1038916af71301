"""Runs contestants in turn, round after round, and takes the median of each figure."""

import json
import statistics
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from commands import Failure, note, run
from cores import HeldCores
from peers import PEERS, Placement

OURS = "Outrigger"
BARE = "Bare loop"

Row = dict[str, Any]
"""One line of `outrigger perf --json`, or the part of it that peer_perf prints."""

Contestant = Callable[[], list[Row]]


@dataclass
class Bench:
    """What every case of one run shares."""

    binary: Path
    rounds: int
    sizes: list[int] | None
    hosts: tuple[str, ...]
    root_port: int
    programs: dict[str, Path] = field(default_factory=dict)
    c_program: Path | None = None
    bare_programs: dict[bool, Path] = field(default_factory=dict)
    """By whether they use TCP."""
    left_out: list[str] = field(default_factory=list)
    cores: HeldCores | None = None

    def ours(
        self, collective: str, placement: Placement, sizes: list[int], *flags: str, **variables: str
    ) -> Contestant:
        """`outrigger perf`, for the figures that only it has."""
        command = [str(self.binary), "perf", collective, "--json", *flags]
        command += ["--sizes", ",".join(map(str, sizes))]
        command += ["--transport", "tcp"] if placement.tcp else []
        if not placement.hosts:
            return lambda: parse(run([*command, "-n", str(placement.ranks)], variables), sizes)
        return self._on_hosts(placement, command, sizes, variables)

    def ours_in_c(
        self, collective: str, placement: Placement, sizes: list[int], memory: str
    ) -> Contestant:
        """The peers' own timing program, on the C library."""
        command = [str(self.c_program), *c_arguments(collective, placement, sizes, memory)]
        variables = {"OUTRIGGER_TRANSPORT": "tcp"} if placement.tcp else {}
        if placement.hosts:
            return self._on_hosts(placement, command, sizes, variables)
        launcher = [str(self.binary), "run", "-n", str(placement.ranks), "--"]
        return lambda: parse(run([*launcher, *command], variables), sizes)

    def bare(
        self, collective: str, placement: Placement, sizes: list[int], memory: str
    ) -> dict[str, Contestant]:
        """The same program with no library, which needs two ranks on two cores of this machine."""
        if placement.ranks != 2 or placement.hosts or placement.shares_cores:
            return {}
        program = str(self.bare_programs[placement.tcp])
        command = [program, *c_arguments(collective, placement, sizes, memory)]
        return {BARE: lambda: parse(run(command), sizes)}

    def _on_hosts(
        self, placement: Placement, command: list[str], sizes: list[int], variables: dict[str, str]
    ) -> Contestant:
        variables["OUTRIGGER_ROOT"] = f"{placement.hosts[0]}:{self.root_port}"
        return lambda: parse(PEERS["openmpi"].launch(placement, command, variables), sizes)

    def peers(
        self, collective: str, placement: Placement, sizes: list[int], memory: str
    ) -> dict[str, Contestant]:
        arguments = c_arguments(collective, placement, sizes, memory)

        def contestant(name: str) -> Contestant:
            command = [str(self.programs[name]), *arguments]
            return lambda: parse(PEERS[name].launch(placement, command), sizes)

        names = [n for n in self.programs if PEERS[n].yielding or not placement.shares_cores]
        return {PEERS[name].title: contestant(name) for name in names}

    def race(self, title: str, contestants: Mapping[str, Contestant]) -> dict[str, list[Row]]:
        """Each contestant's median row for each size. A peer that fails is left out."""
        samples: dict[str, list[list[Row]]] = {name: [] for name in contestants}
        peers = {peer.title for peer in PEERS.values()}
        for number in range(self.rounds):
            note(f"{title}: round {number + 1} of {self.rounds}")
            names = list(samples)
            first = number % len(names)
            for name in names[first:] + names[:first]:
                try:
                    measure = contestants[name]
                    samples[name].append(self.cores.steadily(measure) if self.cores else measure())
                except Failure as failure:
                    if name not in peers:
                        raise Failure(f"{title}: {name}: {failure}") from failure
                    self.left_out.append(f"{name} failed in '{title}': {failure}")
                    note(self.left_out[-1])
                    del samples[name]
        return {name: list(map(median, zip(*runs, strict=True))) for name, runs in samples.items()}

    def race_on_free_cores(
        self, title: str, contestants: Mapping[str, Contestant]
    ) -> dict[str, list[Row]]:
        """For a rank and a daemon on one core, whose yields would go to what holds the cores."""
        with self.cores.released() if self.cores else nullcontext():
            return replace(self, cores=None).race(title, contestants)


def c_arguments(collective: str, placement: Placement, sizes: list[int], memory: str) -> list[str]:
    return [collective, memory, "unpinned" if placement.hosts else "pin", *map(str, sizes)]


def objects(output: str) -> list[Row]:
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if not rows:
        raise Failure("it printed no figures")
    return rows


def parse(output: str, sizes: list[int]) -> list[Row]:
    rows = objects(output)
    if len(rows) != len(sizes):
        raise Failure(f"it printed {len(rows)} rows for {len(sizes)} sizes")
    if any(row["wrong"] for row in rows):
        raise Failure("a result was wrong")
    return rows


def median(rows: tuple[Row, ...]) -> Row:
    """The median of each number, with the last round's value of everything else."""
    numbers = [name for name, value in rows[-1].items() if type(value) in (int, float)]
    return rows[-1] | {name: statistics.median(row[name] for row in rows) for name in numbers}
