#!/usr/bin/env python3
"""Installs the library for each MPI, and runs this directory's programs on it.

It needs benches/peers on PYTHONPATH, as `scripts/test mpi` arranges.
"""

import argparse
import re
import tempfile
from pathlib import Path

from commands import Command, Failure, note, run, run_main
from preloading import MPIS, Mpi, daemon, install_c_library, preloaded

HERE = Path(__file__).resolve().parent
COLLECTIVES = ["collectives", "datatypes", "arithmetic"]
REQUESTS = ["completion", "persistent", "progress", "background", "finalize"]
COMMUNICATORS = ["threads", "constructors", "orders"]
FUNCTIONS = ["Barrier", "Bcast", "Allreduce", "Reduce", "Reduce_scatter_block", "Reduce_scatter"]
FUNCTIONS += [
    name + v for name in ("Allgather", "Alltoall", "Gather", "Scatter") for v in ("", "v")
]


class Build:
    """The library and the test program for one MPI."""

    def __init__(self, mpi: Mpi, c_library: Path, directory: Path) -> None:
        self.mpi = mpi
        self.library = mpi.build_preload(c_library, directory)
        self.program = directory / mpi.name / "tests"
        self.everything = preloaded(self.library, everything=True)
        self.sources = sorted(HERE.glob("*.c"))
        # GCC takes MPICH's MPI_STATUSES_IGNORE for an array that is too short.
        warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-stringop-overflow"]
        mpi.compile(*warnings, "-pthread", *self.sources, "-o", self.program)

    def test_on_hosts(self, ranks: int) -> None:
        tests: Command = [self.program, *COMMUNICATORS, *COLLECTIVES, *REQUESTS]
        outcome = self.mpi.launch(ranks, tests, self.everything).succeeded()
        names = [f"MPI_{name}" for name in FUNCTIONS] + [f"MPI_I{it.lower()}" for it in FUNCTIONS]
        if "MPI_Allreduce_init" in run(["nm", "-D", self.library]):
            names += [f"MPI_{name}_init" for name in FUNCTIONS]
        for name in names:
            outcome.expect(outcome.calls[name, "run here"], f"{name} to run on Outrigger")
        outcome.expect(outcome.total("passed on") == 0, "no call to be passed on")

    def test_offloaded(self, ranks: int, dpu_server: Path, transport: str) -> None:
        with daemon(dpu_server) as dpu:
            variables = self.everything | dpu.variables | {"OUTRIGGER_TRANSPORT": transport}
            tests: Command = [self.program, *COMMUNICATORS, *COLLECTIVES, *REQUESTS]
            outcome = self.mpi.launch(ranks, tests, variables).succeeded()
            counted = dpu.completed_calls()
        outcome.expect(counted > 0, "the daemon to run calls")
        outcome.expect(outcome.total("offloaded") == counted, f"{counted} calls to be offloaded")

    def test_defaults(self) -> None:
        tests: Command = [
            self.program,
            "collectives",
            "completion",
            "background",
            "passing_on",
            "unused",
        ]
        outcome = self.mpi.launch(2, tests, preloaded(self.library)).succeeded()
        calls = outcome.calls
        outcome.expect(calls["MPI_Iallreduce", "run here"] == 4, "large calls to be taken")
        for why, count in (("operator", 4), ("datatype", 2), ("communicator", 2)):
            outcome.expect(
                calls["MPI_Allreduce", f"passed on: {why}"] == count, f"{count} for {why}"
            )
        outcome.expect(calls["MPI_Iallreduce", "passed on: size"], "small calls to be passed on")

        # Without a report, small calls are passed on by a shortcut. Ranks with different datatypes
        # must still agree, and no form or root may take it wrongly.
        quiet = {"LD_PRELOAD": str(self.library), "OUTRIGGER_MPI_THRESHOLD": "48K"}
        self.mpi.launch(2, [self.program, "collectives", "datatypes"], quiet).succeeded()

    def test_errors(self) -> None:
        outcome = self.mpi.launch(2, [self.program, "errors"], self.everything).succeeded()
        invalid = outcome.calls["MPI_Bcast", "passed on: invalid argument"]
        outcome.expect(invalid == 6, "invalid calls to be passed on")
        # With no report, small calls take the shortcut.
        quiet = {"LD_PRELOAD": str(self.library), "OUTRIGGER_MPI_THRESHOLD": "1K"}
        self.mpi.launch(2, [self.program, "refusals"], quiet).succeeded()
        outcome = self.mpi.launch(2, [self.program, "fatal"], self.everything)
        outcome.expect(outcome.status and "ranks disagree" in outcome.errors, "a fatal error")
        outcome = self.mpi.launch(2, [self.program, "abort"], self.everything)
        outcome.expect(outcome.status == 42, "the status given to MPI_Abort")

    def test_fortran(self) -> None:
        program = self.program.with_name("fortran")
        ways = [["-DMPIF_H", "-fallow-argument-mismatch", "-w"]]
        # The other libraries' modules come from a compiler whose format this one may not read.
        ways += [[], ["-DF08"]] if self.mpi.is_from_debian else []
        for flags in ways:
            self.mpi.compile(*flags, HERE / "fortran.F90", "-o", program, fortran=True)
            outcome = self.mpi.launch(2, [program], self.everything).succeeded()
            names = ("Allreduce", "Allgatherv", "Iallreduce", "Ibarrier", "Ibcast", "Barrier")
            expected = {(f"MPI_{name}", "run here"): 2 for name in names}
            outcome.expect(outcome.calls == expected, "each Fortran call to run once on Outrigger")

    def test_linked(self) -> None:
        program, directory = self.program.with_name("linked"), self.library.parent
        link = [f"-L{directory}", f"-Wl,-rpath,{directory}", "-loutrigger-mpi"]
        self.mpi.compile("-pthread", *self.sources, *link, "-o", program)
        variables = {**self.everything, "LD_PRELOAD": ""}
        outcome = self.mpi.launch(2, [program, "arithmetic"], variables).succeeded()
        outcome.expect(outcome.total("run here"), "calls to run on Outrigger")

    def test_shell(self) -> None:
        maps = run(["sh", "-c", "cat /proc/$$/maps"], self.everything)
        if "liboutrigger-mpi" not in maps or re.search(r"libmpi|module\.so", maps):
            raise Failure(f"a preloaded shell should have the entry points alone:\n{maps}")
        script = ["sh", "-c", f"{self.program} arithmetic && true"]
        outcome = self.mpi.launch(2, script, self.everything).succeeded()
        outcome.expect(outcome.total("run here"), "a shell's child to run on Outrigger")
        outcome = self.mpi.launch(1, [self.program, "arithmetic"], self.everything).succeeded()
        outcome.expect(outcome.total("passed on: communicator"), "one rank to be left to MPI")

    def test_bad_settings(self) -> None:
        only_rank_0 = 'test "${PMI_RANK-$OMPI_COMM_WORLD_RANK}" = 0 ||'
        for command, words in (
            ("export OUTRIGGER_MPI_THRESHOLD=big", "OUTRIGGER_MPI_THRESHOLD is 'big'"),
            ("export OUTRIGGER_MPI_REPORT=2", "OUTRIGGER_MPI_REPORT is '2'"),
            ("export OUTRIGGER_TRANSPORT=pigeon", "OUTRIGGER_TRANSPORT"),
            (f"{only_rank_0} export OUTRIGGER_MPI_THRESHOLD=1K", "differs between ranks 0 and 1"),
            (f"export OUTRIGGER_CONNECT_TIMEOUT=1; {only_rank_0} unset LD_PRELOAD", "every rank?"),
        ):
            script = ["sh", "-c", f"{command}; exec {self.program} arithmetic"]
            outcome = self.mpi.launch(2, script, self.everything)
            outcome.expect(outcome.status and words in outcome.errors, f"an error with {words}")
        for ranks in (1, 2):
            misspelt = self.everything | {"OUTRIGGER_MPI_TRESHOLD": "0"}
            outcome = self.mpi.launch(ranks, [self.program, "arithmetic"], misspelt)
            words = "did you mean OUTRIGGER_MPI_THRESHOLD?"
            outcome.expect(outcome.status and words in outcome.errors, f"an error with {words}")

    def test_large(self) -> None:
        outcome = self.mpi.launch(2, [self.program, "many", "huge"], self.everything).succeeded()
        outcome.expect(outcome.total("passed on") == 0, "no call to be passed on")

    def test_with_library_of(self, other: "Build") -> None:
        variables = other.everything | {"IS_FOR_ANOTHER_MPI": "1"}
        outcome = self.mpi.launch(2, [self.program, "collectives", "completion"], variables)
        outcome.succeeded()
        if self.mpi.name in ("intel", "debian-mpich"):
            outcome.expect(outcome.total("run here"), "one build to serve the MPICH family")
        else:
            outcome.expect("it was built for" in outcome.errors and not outcome.calls, "a warning")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="where cargo left the C library and dpu_server")
    parser.add_argument("mpis", nargs="+", choices=MPIS)
    arguments = parser.parse_args()
    dpu_server = arguments.built / "dpu_server"
    with tempfile.TemporaryDirectory() as name:
        c_library = install_c_library(arguments.built, Path(name))
        builds: dict[str, Build] = {}
        for mpi in arguments.mpis:
            note(f"testing under {mpi}")
            build = builds[mpi] = Build(MPIS[mpi], c_library, Path(name))
            # MPICH spins without yielding, so its ranks must not outnumber the cores.
            ranks = {"openmpi": 4, "debian-openmpi": 3}.get(mpi, 2)
            build.test_on_hosts(ranks)
            build.test_offloaded(2, dpu_server, "auto")
            build.test_defaults()
            build.test_errors()
            if build.mpi.mpifort:
                build.test_fortran()
            if mpi == "openmpi":
                build.test_offloaded(3, dpu_server, "tcp")
                build.test_linked()
                build.test_shell()
                build.test_bad_settings()
                build.test_large()
        for program, library in (
            ("openmpi", "mpich"),
            ("mpich", "openmpi"),
            ("mpich", "mpich-abi"),
            ("mpich-abi", "mpich"),
            ("intel", "mpich"),
            ("debian-mpich", "mpich"),
        ):
            if program in builds and library in builds:
                builds[program].test_with_library_of(builds[library])


if __name__ == "__main__":
    run_main(main)
