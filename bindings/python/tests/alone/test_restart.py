"""A daemon restarts under a job."""

import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

COUNT = 20_000


def start_daemon(stack, port):
    command = ["outrigger", "dpu-server", "--listen", "127.0.0.1", "--port", port]
    daemon = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(daemon.kill)
    return daemon, daemon.stdout.readline().split()[-1]


def await_calls(address):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        status = subprocess.check_output(["outrigger", "dpus", "status", address, "--json"])
        if json.loads(status)["dpus"][0]["totals"]["completed_calls"] > 100:
            return
        time.sleep(0.05)
    pytest.fail("the daemon runs no calls")


@pytest.mark.skipif(not shutil.which("outrigger"), reason="needs the outrigger command")
def test_no_call_fails_and_offload_resumes(job, monkeypatch):
    has_joined, must_stop = job.context.Event(), job.context.Event()

    def steps():
        has_joined.set()
        rank, step, is_over = dist.get_rank(), 0, False
        while not is_over:
            sums, received = torch.full([COUNT], step), torch.full([COUNT], -1)
            sums[0] = must_stop.is_set()
            receive = dist.irecv(received, 1 - rank)
            dist.all_reduce(sums)
            dist.send(torch.full([COUNT], step + rank), 1 - rank)
            receive.wait()
            assert (sums[1:] == 2 * step).all() and (received == step + 1 - rank).all()
            step, is_over = step + 1, bool(sums[0])
        return "done"

    def restart():
        try:
            # A rank that is forked later would inherit this thread's pipes.
            assert has_joined.wait(60)
            await_calls(address)
            daemon.terminate()
            assert daemon.wait(60) == 0
            start_daemon(stack, address.split(":")[1])
            await_calls(address)
        finally:
            must_stop.set()

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        daemon, address = start_daemon(stack, "0")
        monkeypatch.setenv("XCCL_TEAM_DPU_ENABLE", "1")
        monkeypatch.setenv("XCCL_TEAM_DPU_SERVER_HOSTNAME", address)
        monkeypatch.setenv("OUTRIGGER_OFFLOAD_THRESHOLD", "0")
        restarting = pool.submit(restart)
        assert job.run(steps, steps) == ["done"] * 2
        restarting.result()
