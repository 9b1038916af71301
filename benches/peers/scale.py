#!/usr/bin/env python3
"""Measures many communicators, many ranks and busy cores, over shared memory and TCP.

Every rank is a process that checks its results, and all share the same cores.

The live communicators have 4 ranks and a limit of 1,024 descriptors. Each makes two allreduces and
an alltoall, and the figure is the growth of the rank that grew most.

Busy cores each have a process that computes at normal priority, in the ranks' session. A library
that never yields does well there, and badly with two ranks on one core.

A first and a last time are seconds apart, in which the machine may move the ranks or its cores.
That alone can double either, so they are measured on one core.

The alltoall has blocks of 1 KiB. Its memory is the sum of the ranks' proportional set sizes,
without socket buffers.

The bytes that one of 16,384 ranks sends are worked out with the real encoder and tree, for host
names of 32 characters. No such job is run.
"""

import argparse
import time
from pathlib import Path

from commands import ROOT, TARGET, Failure, note, run, run_main, time_limit
from compare import conditions, positive, some_of
from load import first_cores
from markdown import figure, table
from peers import OPEN_MPI
from rounds import Bench
from scale_rows import ROWS, Figure, Trial

TRANSPORTS = {"shm": "Shared memory", "tcp": "TCP"}
ROWS_WITH_PEER = {"splits", "busy", "one-core"}
HEADING = ["Row", "Figure", *TRANSPORTS.values(), "Required", "Met"]
ELSEWHERE = (
    "For a rank's verbs memory at 1,024 ranks, run "
    "`scripts/stages/60-verbs memory_is_bounded_at_1024_ranks`."
)

Outcome = list[Figure] | Failure


def main() -> None:
    options = parse_arguments()
    directory = (options.binaries or build()).resolve()
    bench = Bench(directory / "outrigger", options.rounds, sizes=None, hosts=(), root_port=0)
    trials = [Trial(bench, directory / "scale", name, options.quick) for name in TRANSPORTS]
    peers = ["openmpi"] if ROWS_WITH_PEER & set(options.rows) else []
    absence = install_peer() if peers else None
    started, body = time.monotonic(), []
    with first_cores(options.cores):
        for name in options.rows:
            obstacle = absence if name in ROWS_WITH_PEER else None
            body += lines(name, [obstacle or attempt(name, t, options.seconds) for t in trials])
        print(conditions(bench, peers), table(HEADING, body, labels=2), ELSEWHERE, sep="\n\n")
    note(f"took {time.monotonic() - started:.0f} s")


def build() -> Path:
    note("building outrigger and the rank program")
    command = ["cargo", "build", "--release", "--manifest-path", str(ROOT / "Cargo.toml")]
    run([*command, "-p", "outrigger-cli", "-p", "outrigger-benches", "--bins"], seconds=3600)
    return TARGET / "release"


def install_peer() -> Failure | None:
    """Before any row's time limit begins."""
    try:
        OPEN_MPI.install()
    except Failure as failure:
        return Failure(f"Open MPI could not be installed: {failure}")
    return None


def attempt(name: str, trial: Trial, seconds: float) -> Outcome:
    note(f"{name} over {trial.transport}")
    try:
        with time_limit(seconds):
            return ROWS[name](trial)
    except Failure as failure:
        note(str(failure))
        return failure


def lines(name: str, outcomes: list[Outcome]) -> list[list[str]]:
    """A line for each of a row's figures, given each transport's outcome."""
    measured = [outcome for outcome in outcomes if isinstance(outcome, list)]
    if not measured:
        return [[f"`{name}`", "", *(cell(outcome, 0) for outcome in outcomes), "", "**unknown**"]]
    body = []
    for index, figures in enumerate(zip(*measured, strict=True)):
        title, most = figures[0].title, figures[0].most
        if any(one.value > most for one in figures):
            verdict = "**missed**"
        else:
            verdict = "met" if len(measured) == len(outcomes) else "**unknown**"
        cells = [cell(outcome, index) for outcome in outcomes]
        required = f"{most:g} or less" if most else "0"
        body.append(["" if index else f"`{name}`", title, *cells, required, verdict])
    return body


def cell(outcome: Outcome, index: int) -> str:
    if isinstance(outcome, Failure):
        return "Could not run" + ("" if index else f": {outcome}")
    one = outcome[index]
    value = figure(one.value) if one.value <= one.most else f"**{figure(one.value)}**"
    return f"{value} ({one.detail})" if one.detail else value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", type=some_of(ROWS), default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    add("--quick", action="store_true", help="smaller counts and one round, to see that it runs")
    add("--rounds", type=positive, help="of each ratio; default: 3")
    add("--seconds", type=positive, help="for a row over one transport; default: 40 a round")
    add("--cores", type=positive, default=2, help="how many cores all ranks share; default: 2")
    add("--binaries", type=Path, help="a directory with outrigger and scale, instead of a build")
    options = parser.parse_args()
    options.rounds = options.rounds or (1 if options.quick else 3)
    options.seconds = options.seconds or 40 * options.rounds
    return options


if __name__ == "__main__":
    run_main(main)
