"""Tests that start their own ranks. They fork them, so that PyTorch is imported only once."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from datetime import timedelta

import pytest
import torch.distributed as dist

import outrigger.torch  # noqa: F401

PATIENCE_SECONDS = 90


class Job:
    def __init__(self, directory):
        self._store_path, self._processes = str(directory / "store"), []
        self.backend = "outrigger"
        self.context = multiprocessing.get_context("fork")

    def store(self):
        return dist.FileStore(self._store_path, -1)

    def join(self, rank, size, seconds=60):
        timeout = None if seconds is None else timedelta(seconds=seconds)
        dist.init_process_group(
            self.backend, store=self.store(), rank=rank, world_size=size, timeout=timeout
        )

    def run(self, *ranks, joined=True, awaited=None):
        """Runs one function in each rank, and returns what the first `awaited` return or raise."""
        ends = []
        for rank, function in enumerate(ranks):
            ours, theirs = self.context.Pipe()
            place = (rank, len(ranks)) if joined else None
            process = self.context.Process(target=self._rank, args=(place, function, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            ends.append(ours)
        for end in ends[:awaited]:
            assert end.poll(PATIENCE_SECONDS), "a rank hangs"
        return [end.recv() for end in ends[:awaited]]

    def await_exits(self):
        """Waits for the ranks to end by themselves, and gives the next ones a new store."""
        for process in self._processes:
            process.join(PATIENCE_SECONDS)
        self._store_path += "+"

    def end(self):
        """Ends the ranks that are still running, and whatever those have forked."""
        for process in self._processes:
            # The id of a rank that has ended may be another process's by now.
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def _rank(self, place, function, end):
        os.setpgid(0, 0)
        try:
            if place:
                self.join(*place)
            end.send(function())
        except BaseException as error:
            traceback.print_exc()
            end.send(error)
        # A rank that is done stays, or its exit would be the others' failure.
        end.poll(PATIENCE_SECONDS)


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OUTRIGGER_", "XCCL_")) or name.endswith("_SOCKET_IFNAME"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OUTRIGGER_ADDR", "127.0.0.1")
    job = Job(tmp_path)
    yield job
    job.end()


@pytest.fixture(params=["outrigger", "gloo"])
def either(job, request, monkeypatch):
    """A job on each backend, for a program that must work on ours because it does on Gloo."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job.backend = request.param
    return job
