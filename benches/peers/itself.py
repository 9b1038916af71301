"""The cases that set Outrigger against itself. Each returns a section of Markdown."""

from collections.abc import Callable

from commands import Failure
from markdown import at_least, at_most, figure, size, table
from peers import Placement
from rounds import OURS, Bench
from versus import SIZES

PAIR = Placement(2)
MIB = 1 << 20


def one_size(bench: Bench) -> int:
    return max(bench.sizes or [16 * MIB])


def halves(bench: Bench) -> str:
    count = one_size(bench)
    title = f"Half precision: allreduce of {size(count)}, 2 ranks"
    dtypes = ("f32", "bf16", "f16")
    results = bench.race(
        title, {t: bench.ours("allreduce", PAIR, [count], "--dtype", t) for t in dtypes}
    )
    rows = []
    for dtype, [row] in results.items():
        share = results["f32"][0]["time_us"] / row["time_us"]
        verdict = "" if dtype == "f32" else at_least(share, 0.8)
        rows.append([dtype, figure(row["time_us"]), f"{share:.2f}", verdict])
    return section(title, table(["Type", "µs", "Bytes per second over f32's", "Target"], rows))


def reproducible(bench: Bench) -> str:
    count = one_size(bench)
    title = f"Reproducible mode: allreduce of {size(count)}"
    rows = []
    for ranks in (2, 4, 8):
        modes = {
            mode: bench.ours("allreduce", Placement(ranks), [count], OUTRIGGER_REPRODUCIBLE=flag)
            for mode, flag in (("default", "0"), ("reproducible", "1"))
        }
        default, ordered = (row["time_us"] for [row] in bench.race(title, modes).values())
        share = default / ordered
        rows.append(
            [str(ranks), figure(default), figure(ordered), f"{share:.2f}", at_least(share, 0.8)]
        )
    heading = ["Ranks", "Default, µs", "Reproducible, µs", "Bandwidth over the default's", "Target"]
    return section(title, table(heading, rows))


def offload(bench: Bench) -> str:
    count = one_size(bench)
    title = f"Offload: allreduce of {size(count)}, 2 ranks, daemons on the same cores"
    over_tcp = Placement(2, tcp=True)
    setups = {
        "Host only": (PAIR, []),
        "Mapped daemon": (PAIR, ["--dpu"]),
        "Host only, TCP": (over_tcp, []),
        "Unmapped daemon, TCP": (over_tcp, ["--dpu"]),
    }
    contestants = {
        name: bench.ours("allreduce", placement, [count], "--overlap", *flags)
        for name, (placement, flags) in setups.items()
    }
    columns = [row for [row] in bench.race_on_free_cores(title, contestants).values()]
    if [row["offloaded"] for row in columns] != [False, True, False, True]:
        raise Failure(f"{title}: a run was offloaded when it should not be, or the reverse")

    def plain(field: str) -> list[float]:
        return [row[field] for row in columns]

    def over_host(field: str) -> list[float]:
        """Each column over the host-only one with the same transport."""
        return [row[field] / columns[index & ~1][field] for index, row in enumerate(columns)]

    time, sleeping = over_host("time_us"), plain("sleeping_overlap_percent")
    cpu = [100 * share for share in over_host("host_cpu_us")]
    lines = [
        ("Time, µs", plain("time_us"), ""),
        ("Time over host-only", time, at_most(time[1], 1.25)),
        ("Host CPU, µs", plain("host_cpu_us"), ""),
        ("Host CPU, % of host-only", cpu, at_most(cpu[1], 2)),
        ("Overlap with sleeping compute, %", sleeping, at_least(sleeping[1], 95)),
        ("Overlap with busy compute, %", plain("busy_overlap_percent"), ""),
    ]
    rows = [[name, *map(figure, values), verdict] for name, values, verdict in lines]
    return section(title, table(["", *setups, "Target when mapped"], rows))


def startup(bench: Bench) -> str:
    title = "Start-up"
    limits_ms = {2: 20, 32: 1000}
    jobs = {str(n): bench.ours("barrier", Placement(n), [0], "-v", "--iters=1") for n in limits_ms}
    rows = []
    for ranks, [row] in bench.race(title, jobs).items():
        milliseconds = row["startup_us"] / 1000
        rows.append([ranks, figure(milliseconds), at_most(milliseconds, limits_ms[int(ranks)])])
    return section(title, table(["Ranks", "Until every rank is ready, ms", "Target"], rows))


def growth(bench: Bench) -> str:
    """On private buffers, since a rank's resident set also counts the pool pages of its peer."""
    title = "Ten times the size: allreduce, 2 ranks, private buffers"
    small = max(bench.sizes or [64 * MIB])
    counts = (small, 10 * small)
    jobs = {size(n): bench.ours("allreduce", PAIR, [n], "-v", "--memory=private") for n in counts}
    columns = [row for [row] in bench.race(title, jobs).values()]
    times = [row["time_us"] for row in columns]
    beyond = [(row["peak_resident_bytes"] - row["bytes"]) / MIB for row in columns]
    factor, added = times[1] / times[0], beyond[1] - beyond[0]
    rows = [
        ["Time, µs", *map(figure, times), f"{factor:.1f} times", at_most(factor, 12)],
        ["Memory beyond the buffer, MiB", *map(figure, beyond), f"{added:+.1f}", at_most(added, 1)],
    ]
    return section(title, table(["", *jobs, "Growth", "Target"], rows))


def counters(bench: Bench) -> str:
    placement, sizes = Placement(len(bench.hosts) or 2, hosts=bench.hosts), bench.sizes or SIZES
    results = bench.race("Counters", {OURS: bench.ours("allreduce", placement, sizes, "-v")})[OURS]
    names = {
        "work_requests": "Work requests",
        "doorbells": "Doorbells",
        "completions": "Completions",
        "copied_bytes": "Bytes copied by the CPU",
    }
    rows = [
        [name, *(f"{sum(link[field] for link in row['links']):.1f}" for row in results)]
        for field, name in names.items()
    ]
    title = f"Rank 0's work for one allreduce, {placement.ranks} ranks, {results[0]['transport']}"
    return section(title, table(["", *map(size, sizes)], rows))


def section(title: str, body: str) -> str:
    return f"### {title}\n\n{body}"


CASES: dict[str, Callable[[Bench], str]] = {
    case.__name__: case for case in (halves, reproducible, offload, startup, growth, counters)
}
