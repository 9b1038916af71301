"""The plot: a panel for each case, with each peer's time over Outrigger's on a log scale."""

import math
from collections.abc import Iterator
from html import escape

from markdown import size
from peers import PEERS
from rounds import OURS
from versus import Outcome

COLUMNS, WIDTH, HEIGHT, LEGEND = 3, 350, 220, 34
LEFT, RIGHT, TOP, BOTTOM = 40, 28, 30, 30
PALETTE = ("#0072b2", "#56b4e9", "#009e73", "#d55e00", "#cc79a7")
COLOURS = {peer.title: colour for peer, colour in zip(PEERS.values(), PALETTE, strict=True)}
OCTAVES = range(-2, 6)


def draw(outcomes: list[Outcome]) -> str:
    width, height = COLUMNS * WIDTH, LEGEND + HEIGHT * math.ceil(len(outcomes) / COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(LEFT, 20, "A peer's time over Outrigger's. Above 1, Outrigger is faster.", "start"),
    ]
    shown = [name for name in COLOURS if any(name in outcome.times for outcome in outcomes)]
    for index, name in enumerate(shown):
        x = 420 + 125 * index
        parts += [dot(x, 16, COLOURS[name]), text(x + 8, 20, name, "start")]
    for index, outcome in enumerate(outcomes):
        row, column = divmod(index, COLUMNS)
        parts.append(f'<g transform="translate({column * WIDTH} {LEGEND + row * HEIGHT})">')
        parts += [*panel(outcome), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def panel(outcome: Outcome) -> Iterator[str]:
    step = (WIDTH - LEFT - RIGHT) / max(1, len(outcome.sizes) - 1)
    xs = [LEFT + step * index for index in range(len(outcome.sizes))]
    yield text(WIDTH / 2, 16, outcome.title, "middle")
    for octave in OCTAVES:
        y = height_of(2.0**octave)
        yield line([(LEFT, y), (WIDTH - RIGHT, y)], "#ddd" if octave else "black")
        edge = {OCTAVES[0]: "≤", OCTAVES[-1]: "≥"}.get(octave, "")
        yield text(LEFT - 6, y + 4, f"{edge}{2.0**octave:g}", "end")
    for x, count in zip(xs, outcome.sizes, strict=True):
        yield text(x, HEIGHT - BOTTOM + 16, size(count), "middle")
    for name, times in outcome.peers.items():
        pairs = zip(xs, times, outcome.times[OURS], strict=True)
        points = [(x, height_of(theirs / ours)) for x, theirs, ours in pairs]
        yield line(points, COLOURS[name])
        yield from (dot(x, y, COLOURS[name]) for x, y in points)


def height_of(ratio: float) -> float:
    share = (OCTAVES[-1] - math.log2(ratio)) / (OCTAVES[-1] - OCTAVES[0])
    return TOP + (HEIGHT - TOP - BOTTOM) * min(1, max(0, share))


def text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>'
