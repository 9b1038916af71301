"""The MPI libraries: how each is installed, configured and launched."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from commands import CACHE, HERE, Command, Failure, note, run

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Placement:
    """Where a job's ranks are, and how they may talk."""

    ranks: int
    tcp: bool = False
    hosts: tuple[str, ...] = ()

    @property
    def shares_cores(self) -> bool:
        return not self.hosts and self.ranks > len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Installation:
    """Packages in a prefix of their own in the cache."""

    name: str
    packages: tuple[str, ...]
    from_pypi: bool = False

    @property
    def prefix(self) -> Path:
        return CACHE / self.name

    def build(self, program: str) -> Path:
        """Installs the packages if need be, and compiles one of this directory's C programs."""
        self.install()
        source, binary = HERE / f"{program}.c", self.prefix / "bin" / program
        library = self.prefix / "lib"
        # Another checkout may be running the old binary, so the new one is moved into place.
        fresh = binary.with_suffix(f".{os.getpid()}")
        compile_flags = ["-O2", "-Wall", f"-I{self.prefix / 'include'}"]
        link_flags = [f"-L{library}", f"-Wl,-rpath,{library},--allow-shlib-undefined", "-lmpi"]
        run(["cc", *compile_flags, source, "-o", fresh, *link_flags])
        return fresh.replace(binary)

    def install(self) -> None:
        finished = self.prefix / ".installed"
        if finished.exists():
            return
        note(f"installing {' '.join(self.packages)} in {self.prefix}")
        if self.from_pypi:
            installer = [sys.executable, "-m", "pip", "install", "--ignore-installed"]
        else:
            verb = "install" if (self.prefix / "conda-meta").exists() else "create"
            installer = ["micromamba", verb, "--yes", "--override-channels", "-c", "conda-forge"]
        run([*installer, "--quiet", "--prefix", self.prefix, *self.packages], seconds=900)
        finished.touch()

    def versions(self) -> list[str]:
        records = [*self.prefix.glob("conda-meta/*.json"), *self.prefix.glob("lib*/*/*/*-info")]
        wanted = {package.split("=")[0].replace("-", "_") for package in self.packages}
        found = (re.match(r"(\w+)-(\d[\d.]*\d)", record.name) for record in records)
        return sorted(f"{match[1]} {match[2]}" for match in found if match and match[1] in wanted)


OPEN_MPI = Installation("openmpi", ("openmpi=5", "ucx", "ucc"))
MPICH = Installation("mpich", ("mpich=5",))
INTEL_MPI = Installation("intel-mpi", ("impi-rt", "impi-devel"), from_pypi=True)


@dataclass(frozen=True)
class Peer:
    """A library with its settings: always, then for each kind of placement."""

    title: str
    installation: Installation
    always: Variables
    shared_memory: Variables
    tcp: Variables
    loopback: Variables
    yielding: Variables = field(default_factory=dict)

    def variables(self, placement: Placement) -> dict[str, str]:
        variables = dict(self.always)
        if placement.tcp:
            variables |= self.tcp
        elif not placement.hosts:
            variables |= self.shared_memory
        if not placement.hosts:
            variables |= self.loopback
        if placement.shares_cores:
            variables |= self.yielding
        return variables

    def launch(self, placement: Placement, program: Command, extra: Variables | None = None) -> str:
        """Runs `program` as every rank, with no binding: the ranks pin themselves."""
        variables = {**self.variables(placement), **(extra or {})}
        hosts = ",".join(placement.hosts)
        if self.installation is OPEN_MPI:
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            options += ["--host", hosts, "--map-by", "node"] if hosts else []
            options += [word for name in variables for word in ("-x", name)]
        else:
            options = ["-hosts", hosts, "-ppn", "1"] if hosts else ["-hosts", "127.0.0.1"]
            options += [] if hosts else ["-launcher", "fork", "-localhost", "127.0.0.1"]
        launcher = self.installation.prefix / "bin" / "mpiexec"
        return run([launcher, *options, "-n", str(placement.ranks), *program], variables)


UCX_SHARED_MEMORY = {"UCX_TLS": "sm,self"}
UCX_TCP = {"UCX_TLS": "tcp,self"}
UCX_LOOPBACK = {"UCX_NET_DEVICES": "lo"}


def open_mpi(title: str, **parameters: str) -> Peer:
    # It yields by itself when it counts too few cores, and its count ignores the affinity mask.
    always = {"mpi_yield_when_idle": "0", **parameters}
    return Peer(
        title,
        OPEN_MPI,
        always={f"OMPI_MCA_{name}": value for name, value in always.items()},
        shared_memory={"OMPI_MCA_btl": "sm,self", **UCX_SHARED_MEMORY},
        tcp={"OMPI_MCA_btl": "tcp,self", "UCC_TLS": "ucp,self", **UCX_TCP},
        loopback={"OMPI_MCA_btl_tcp_if_include": "lo", **UCX_LOOPBACK},
        yielding={"OMPI_MCA_mpi_yield_when_idle": "1"},
    )


# Open MPI passes over UCX on a machine with no RDMA device unless it is told otherwise.
ON_UCX = {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}

PEERS = {
    "openmpi": open_mpi("Open MPI", pml="ob1", coll_ucc_enable="0"),
    "ucx": open_mpi("Open MPI on UCX", **ON_UCX, coll_ucc_enable="0"),
    "ucc": open_mpi("UCC", **ON_UCX, coll_ucc_enable="1", coll_ucc_priority="100"),
    "mpich": Peer(
        "MPICH",
        MPICH,
        always={},
        shared_memory=UCX_SHARED_MEMORY,
        tcp={"MPIR_CVAR_NOLOCAL": "1", **UCX_TCP},
        loopback=UCX_LOOPBACK,
        # It spins whatever MPIR_CVAR_ENABLE_HEAVY_YIELD says, and takes minutes on shared cores.
    ),
    "intel": Peer(
        "Intel MPI",
        INTEL_MPI,
        always={
            "I_MPI_ROOT": str(INTEL_MPI.prefix),
            "I_MPI_PIN": "0",
            "FI_PROVIDER_PATH": str(INTEL_MPI.prefix / "lib"),
            "LD_LIBRARY_PATH": str(INTEL_MPI.prefix / "lib"),
        },
        shared_memory={"I_MPI_FABRICS": "shm"},
        # Without pt2pt its collectives use shared memory whatever the fabric.
        tcp={"I_MPI_FABRICS": "ofi", "FI_PROVIDER": "tcp", "I_MPI_COLL_INTRANODE": "pt2pt"},
        loopback={"FI_TCP_IFACE": "lo"},
        yielding={"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"},
    ),
}


def prepare(names: list[str], left_out: list[str]) -> dict[str, Path]:
    """The timing program of each peer that could be installed."""
    programs = {}
    for name in names:
        try:
            programs[name] = PEERS[name].installation.build("peer_perf")
        except Failure as failure:
            left_out.append(f"{PEERS[name].title} could not be installed: {failure}")
            note(left_out[-1])
    return programs
