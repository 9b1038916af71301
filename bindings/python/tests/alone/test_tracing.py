"""PyTorch's own tools see the calls."""

import json
import pickle
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode

from outrigger.torch import Error


def each_collective():
    size, own = dist.get_world_size(), torch.ones(2, 3)
    blocks = [torch.ones(2, 3) for _ in range(size)]
    whole, root = torch.cat(blocks), blocks if dist.get_rank() == 0 else None
    dist.all_reduce(own)
    dist.broadcast(own, 0)
    dist.reduce(own, 0)
    dist.all_gather(blocks, own)
    dist.all_gather_into_tensor(whole, own)
    dist.reduce_scatter(own, blocks)
    dist.reduce_scatter_tensor(own, whole)
    dist.gather(own, root, 0)
    dist.scatter(own, root, 0)
    dist.all_to_all_single(whole.clone(), whole)
    dist.barrier()


@pytest.mark.parametrize("async_op", [False, True])
def test_the_profiler_has_sizes_and_true_durations(job, async_op, tmp_path):
    def profiled():
        with torch.profiler.profile(record_shapes=True) as profile:
            job.store().set("profiling", "1")
            work = dist.all_reduce(torch.ones(5, 7), async_op=async_op)
            time.sleep(1.5)
            assert work is None or work.wait()
        profile.export_chrome_trace(str(tmp_path / "trace"))
        [event] = [event for event in profile.events() if event.name == "outrigger:all_reduce"]
        return event.input_shapes, event.time_range.elapsed_us() / 1e6

    def late():
        job.store().wait(["profiling"])
        time.sleep(0.3)
        dist.all_reduce(torch.ones(5, 7))

    (shapes, seconds), _ = job.run(profiled, late)
    # It lasts until the late rank has come, and not until the wait.
    assert shapes == [[5, 7]] and 0.25 < seconds < 1.4
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    [record] = [event["args"] for event in events if event["name"] == "record_param_comms"]
    assert (record["In msg nelems"], record["Group size"]) == (35, 2)


def test_comm_debug_mode_counts_them(job):
    def rank():
        with CommDebugMode() as mode:
            each_collective()
        return mode.get_total_counts(), mode.get_comm_counts()[torch.ops.c10d.allreduce_]

    assert job.run(rank, rank) == [(10, 1)] * 2


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_pre_hook"), reason="this PyTorch has no such hooks"
)
@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_groups_hooks_see_them(job, when):
    def rank():
        seen = []
        getattr(dist.group.WORLD, f"register_{when}_hook")(1, lambda _: seen.append(1))
        each_collective()
        return len(seen)

    assert job.run(rank, rank) == [11, 11]


def test_the_trace_analyser_finds_the_rank_that_skipped_a_call(job, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    (traces := tmp_path / "traces").mkdir()

    def rank():
        each_collective()
        if dist.get_rank() != 1:
            with pytest.raises(Error, match="timed out"):
                dist.all_reduce(torch.ones(4), async_op=True).wait(dist.default_pg_timeout / 3600)
        trace = torch._C._distributed_c10d._dump_fr_trace()
        (traces / f"rank_{dist.get_rank()}").write_bytes(trace)
        return [
            (entry["input_sizes"], entry["state"], [frame["name"] for frame in entry["frames"]])
            for entry in pickle.loads(trace)["entries"]
        ]

    waiting, skipping, _ = job.run(rank, rank, rank)
    assert (len(waiting), len(skipping)) == (12, 11)
    assert waiting[0][:2] == ([[2, 3]], "completed")
    assert waiting[-1][:2] == ([[4]], "started") and "rank" in waiting[-1][2]

    analyser = pytest.importorskip("torch.distributed.flight_recorder.fr_trace").__name__
    command = [sys.executable, "-m", analyser, traces, "--prefix", "rank_"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert report.returncode == 0, report.stderr
    assert "sequence number: 12" in report.stderr and "missing ranks: {1}" in report.stderr
    assert report.stderr.count("sequence number") == 1, report.stderr
