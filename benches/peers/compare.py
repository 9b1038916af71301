#!/usr/bin/env python3
"""Times Outrigger against Open MPI, UCC, MPICH and Intel MPI, and against itself.

It needs Python 3.10, a C compiler and micromamba, and installs the peers in
~/.cache/outrigger/peers. It prints each library's times as well as the ratios. In each round every
library runs once on the same cores, and a different one goes first. A figure is the median over
the rounds.

Every library runs peer_perf.c, Outrigger through its C library. That has the method in
`outrigger perf --help`, but ends a pass after 0.1 s. Private buffers come from malloc. Against
pool buffers the peers get MPI_Alloc_mem with huge pages advised. peers.py has their settings. With
more ranks than cores they are told to yield, and MPICH, which spins anyway, is left out. More than
two ranks first pass barriers for 0.5 s, while the kernel spreads them over the cores.

Two ranks also run that program as a bare loop, with no library (peer_perf_bare.h). It is not a
peer: its ratio shows about how far any library could go on the machine.

A hypervisor moves virtual cores between dies, which changes every library's time several times
over. --distance holds them about that far apart with a thread of the lowest priority, and repeats
a run after which they have moved. The offload case runs without that thread, which would take its
yields.

--hosts runs one rank on each host, over verbs. The hosts need ssh without a password, and the same
paths. That has been tried only with one machine named twice.
"""

import argparse
import os
import platform
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import itself
import plot
import versus
from commands import HERE, ROOT, TARGET, Command, note, run, run_main
from cores import HeldCores
from markdown import splice
from peers import OPEN_MPI, PEERS, prepare
from preloading import install_c_library
from rounds import Bench

PAGE = ROOT / "docs" / "benchmarks.md"
PLOT = "benchmarks.svg"
CASES = [*versus.CASES, *itself.CASES]
NETWORK_CASES = [*(name for name, case in versus.CASES.items() if case.ranks == 2), "counters"]


def main() -> None:
    options = parse_arguments()
    started = time.monotonic()
    if options.docs:
        splice(PAGE.read_text(), "")
    if not options.hosts:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    binary = options.binary or build(with_verbs=bool(options.hosts))
    bench = Bench(binary.resolve(), options.rounds, options.sizes, options.hosts, options.port)
    cases = [versus.CASES[name] for name in options.cases if name in versus.CASES]
    if options.hosts:
        OPEN_MPI.install()
    if cases:
        bench.programs = prepare(options.peers, bench.left_out)
        bench.c_program = build_c_program(bench.binary.parent)
        folder = bench.c_program.parent
        bench.bare_programs = {tcp: build_bare(folder, tcp) for tcp in (False, True)}
    if options.distance:
        bench.cores = HeldCores(options.distance)

    pairs = [versus.measure(bench, case) for case in cases]
    outcomes, steps = [call for call, _ in pairs], [step for _, step in pairs]
    details = [outcome.details() for pair in pairs for outcome in pair]
    sections = [itself.CASES[name](bench) for name in options.cases if name in itself.CASES]
    directory = PAGE.parent if options.docs else options.output
    directory.mkdir(parents=True, exist_ok=True)
    if outcomes:
        picture = f"![Each peer's time over Outrigger's]({PLOT})"
        sections[:0] = [versus.summary(outcomes), picture, versus.summary(steps)]
        (directory / PLOT).write_text(plot.draw(outcomes))
    results = "\n\n".join([conditions(bench, bench.programs), *sections])
    whole = "\n\n".join([results, *details])
    page = splice(PAGE.read_text(), results) if options.docs else whole + "\n"
    (directory / PAGE.name).write_text(page)
    print(whole)
    note(f"wrote {directory / PAGE.name} after {time.monotonic() - started:.0f} s")


def build(with_verbs: bool) -> Path:
    note("building outrigger")
    command = ["cargo", "build", "--release", "--manifest-path", str(ROOT / "Cargo.toml")]
    command += ["-p", "outrigger-cli", "-p", "outrigger-c"]
    run([*command, *(["--features", "verbs-dlopen"] if with_verbs else [])], seconds=3600)
    return TARGET / "release" / "outrigger"


def build_c_program(built: Path) -> Path:
    """The timing program on the C library that cargo left in `built`."""
    prefix = install_c_library(built, built / "peers")
    program, library = prefix / "peer_perf", prefix / "lib"
    command: Command = ["cc", "-O2", "-Wall", "-DWITH_OUTRIGGER", f"-I{prefix / 'include'}"]
    link_flags = [f"-L{library}", f"-Wl,-rpath,{library}", "-loutrigger"]
    run([*command, HERE / "peer_perf.c", "-o", program, *link_flags])
    return program


def build_bare(directory: Path, tcp: bool) -> Path:
    program = directory / ("bare_tcp" if tcp else "bare")
    command: Command = ["cc", "-O3", "-Wall", "-DBARE", *(["-DOVER_TCP"] if tcp else [])]
    is_x86 = platform.machine() == "x86_64"
    tuning = ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]
    run([*command, *tuning, HERE / "peer_perf.c", "-o", program])
    return program


def conditions(bench: Bench, peers: Collection[str]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    cores = f"{len(os.sched_getaffinity(0))} cores of {processor}"
    kernel = ".".join(platform.release().split(".")[:2])
    machine = f"{len(bench.hosts)} hosts" if bench.hosts else f"{cores}, Linux {kernel}"
    command = shlex.join([f"benches/peers/{Path(sys.argv[0]).name}", *sys.argv[1:]])
    versions = {version for name in peers for version in PEERS[name].installation.versions()}
    lines = [f"`{command}` on {machine}. Rounds: {bench.rounds}."]
    if bench.cores:
        least, most = min(bench.cores.distances_ns), max(bench.cores.distances_ns)
        lines.append(f"A cache line took {least} to {most} ns between the cores.")
    lines += [f"Peers: {', '.join(sorted(versions))}."] if versions else []
    return "\n".join([*lines, *(f"Left out: {reason}." for reason in bench.left_out)])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--cases", type=some_of(CASES), help=f"any of {', '.join(CASES)}")
    add("--peers", type=some_of(PEERS), default=list(PEERS), help=f"any of {', '.join(PEERS)}")
    add("--sizes", type=sizes, help="such as 8,1K,64M; a case with one size takes the largest")
    add("--rounds", type=positive, default=5, help="default: 5")
    add("--cores", type=positive, default=2, help="how many cores all ranks share; default: 2")
    add("--distance", type=positive, metavar="NS", help="hold virtual cores this far apart")
    add("--hosts", type=hosts, default=(), help="run one rank on each, through mpirun")
    add("--port", type=positive, default=29517, help="for the rendezvous on the first host")
    add("--binary", type=Path, help="this outrigger and the C library beside it, not a new build")
    add("--output", type=Path, default=TARGET / "peers", help="where the tables and plot go")
    add("--docs", action="store_true", help="write the ratios into docs/benchmarks.md")
    options = parser.parse_args()
    local_cases = [name for name in CASES if name != "counters"]
    options.cases = options.cases or (NETWORK_CASES if options.hosts else local_cases)
    if options.hosts and not set(options.cases) <= set(NETWORK_CASES):
        parser.error(f"with --hosts the cases are {', '.join(NETWORK_CASES)}")
    return options


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def sizes(text: str) -> list[int]:
    counts = []
    for item in text.upper().split(","):
        match = re.fullmatch(r"(\d+)([KMG]?)", item)
        count = int(match[1]) << 10 * ["", "K", "M", "G"].index(match[2]) if match else 0
        if not 0 < count <= 4 << 30:
            raise argparse.ArgumentTypeError(f"{item!r} is not a size from 1 to 4G")
        counts.append(count)
    return counts


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def hosts(text: str) -> tuple[str, ...]:
    names = tuple(text.split(","))
    if len(names) < 2 or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise argparse.ArgumentTypeError("it takes two or more host names, with commas between")
    return names


if __name__ == "__main__":
    run_main(main)
