"""Every rank runs these tests, in the same order: `LAUNCHER python -m pytest -x in_job`."""

from datetime import timedelta

import pytest
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import outrigger.torch  # noqa: F401

# The tests use the newest names.
for module, new, old in [
    (dist, "all_gather_single", "all_gather_into_tensor"),
    (dist, "reduce_scatter_single", "reduce_scatter_tensor"),
    (functional, "all_gather_single", "all_gather_tensor"),
    (functional, "reduce_scatter_single", "reduce_scatter_tensor"),
]:
    vars(module).setdefault(new, getattr(module, old))


def pytest_addoption(parser):
    parser.addoption("--ranks", type=int, required=True, help="how many the launcher started")
    parser.addoption("--offloaded", action="store_true", help="whether they have DPUs")


@pytest.fixture(scope="session", autouse=True)
def world():
    dist.init_process_group("outrigger", timeout=timedelta(seconds=120))
    yield
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def size():
    return dist.get_world_size()
