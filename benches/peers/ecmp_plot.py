"""Prints the plot of what benches/ecmp measured: a bar for each case, and a dot for each run."""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from plot import dot, line, text

WIDTH, LEFT, RIGHT, TOP, ROW, BOTTOM = 760, 225, 60, 52, 28, 44
MOST_MBIT, STEP_MBIT = 1000, 250
OURS, THEIRS = "#9ecae9", "#f2c29b"
PARTS = ("seeds", "lanes", "peers", "faults")


@dataclass
class Case:
    colour: str
    capacity: float
    runs: list[float] = field(default_factory=list)


def read(paths: list[Path]) -> dict[str, Case]:
    """Each line of a file is a case, its Mbit/s and the capacity."""
    cases: dict[str, Case] = {}
    for path in sorted(paths, key=lambda path: PARTS.index(path.stem)):
        colour = THEIRS if path.stem == "peers" else OURS
        for name, mbit, capacity in (row.split("\t") for row in path.read_text().splitlines()):
            cases.setdefault(name, Case(colour, float(capacity))).runs.append(float(mbit))
    return cases


def draw(cases: dict[str, Case]) -> Iterator[str]:
    floor = TOP + ROW * len(cases)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {floor + BOTTOM}"'
        ' font-family="sans-serif" font-size="12">'
    )
    yield f'<rect width="{WIDTH}" height="{floor + BOTTOM}" fill="white"/>'
    yield text(LEFT, 20, "Allreduce between two hosts, over four equal-cost paths", "start")
    yield text(LEFT, 38, "Bar: the median. Dots: the runs. Black mark: the capacity.", "start")
    for mbit in range(0, MOST_MBIT + 1, STEP_MBIT):
        yield line([(across(mbit), TOP), (across(mbit), floor)], "#ddd")
        yield text(across(mbit), floor + 16, str(mbit), "middle")
    yield text(across(MOST_MBIT / 2), floor + 34, "Mbit/s", "middle")
    for index, (name, case) in enumerate(cases.items()):
        yield from bar(name, case, TOP + ROW * (index + 0.5))
    yield "</svg>"


def bar(name: str, case: Case, y: float) -> Iterator[str]:
    median, limit = statistics.median(case.runs), across(case.capacity)
    yield text(LEFT - 8, y + 4, name, "end")
    yield (
        f'<rect x="{LEFT}" y="{y - 10}" width="{across(median) - LEFT:.1f}" height="20"'
        f' fill="{case.colour}"/>'
    )
    yield line([(limit, y - 12), (limit, y + 12)], "black")
    yield text(WIDTH - 16, y + 4, f"{median:.0f}", "end")
    # Runs that agree would hide each other.
    for place, mbit in enumerate(case.runs if len(case.runs) > 1 else []):
        yield dot(across(mbit), y - 8 + 16 * place / (len(case.runs) - 1), "#3339")


def across(mbit: float) -> float:
    return LEFT + (WIDTH - LEFT - RIGHT) * mbit / MOST_MBIT


if __name__ == "__main__":
    print(*draw(read([Path(name) for name in sys.argv[1:]])), sep="\n")
