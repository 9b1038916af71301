"""Times `torch.distributed.all_reduce` of ordinary f32 tensors, on Outrigger and on Gloo."""

import statistics
import time
from typing import cast

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import pair

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10}
SIZES |= {"1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
ROUNDS = 5
WARM_UP = 2


def microseconds(group: dist.ProcessGroup, nbytes: int, is_checked: bool = True) -> float:
    """The median call, each on a freshly written input and with its result checked."""
    pattern = (torch.arange(nbytes // 4) % 1021).float()
    tensor, expected = torch.empty_like(pattern), torch.empty_like(pattern)
    times = []
    for call in range(WARM_UP + max(5, min(200, (64 << 20) // nbytes))):
        torch.add(pattern, call + dist.get_rank(), out=tensor)
        # The same barrier for both, so that a rank is not timed while its peer is still writing.
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        times.append(time.perf_counter() - started)
        torch.add(pattern, call + (pair.RANKS - 1) / 2, out=expected).mul_(pair.RANKS)
        if not torch.equal(tensor, expected) and is_checked:
            raise AssertionError(f"{dist.get_backend(group)} is wrong at {nbytes} bytes")
    return 1e6 * statistics.median(pair.slowest(times[WARM_UP:]))


def measure(groups: pair.Groups) -> None:
    rounds: dict[str, dict[str, list[float]]] = {name: {s: [] for s in SIZES} for name in groups}
    # PyTorch's own backend that does nothing.
    fake, idle = cast(dist.ProcessGroup, dist.new_group(backend="fake")), []
    for _ in range(ROUNDS):
        idle.append(microseconds(fake, SIZES["8 B"], is_checked=False))
        for size, nbytes in SIZES.items():
            for name, group in groups.items():
                rounds[name][size].append(microseconds(group, nbytes))
    medians = {name: list(map(statistics.median, rounds[name].values())) for name in groups}
    ratios = [gloo / ours for gloo, ours in zip(medians["Gloo"], medians["Outrigger"], strict=True)]
    pair.report(
        pair.row("µs", *SIZES),
        pair.row("---", *["---:"] * len(SIZES)),
        *(pair.row(name, *(f"{t:.1f}" for t in times)) for name, times in medians.items()),
        pair.row("Ratio", *(f"{ratio:.1f}" for ratio in ratios)),
        f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}, worst {min(ratios):.1f}",
        f"8 B takes {medians['Outrigger'][0] - statistics.median(idle):.1f} µs more than on a "
        f"backend that does nothing ({statistics.median(idle):.1f} µs)",
    )


if __name__ == "__main__":
    pair.run(measure)
