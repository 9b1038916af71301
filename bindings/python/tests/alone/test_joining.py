import ctypes
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from outrigger.torch import Error, _joining


def count_ranks():
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


def test_a_store_can_be_used_again(job):
    def rank(number):
        counts = []
        for _ in range(3):
            job.join(number, 3)
            counts.append(count_ranks())
            dist.destroy_process_group()
        return counts

    ranks = [lambda number=number: rank(number) for number in range(3)]
    assert job.run(*ranks, joined=False) == [[3, 3, 3]] * 3


def test_missing_ranks_are_named_and_the_next_try_works(job):
    [error] = job.run(lambda: job.join(0, 3, seconds=0.2), joined=False)
    assert isinstance(error, Error) and str(error).startswith("missing ranks 1, 2:")
    assert error.ranks == (1, 2)
    assert job.run(count_ranks, count_ranks, count_ranks) == [3, 3, 3]


def test_one_ranks_bad_setting_is_every_ranks_error(job):
    def misconfigured():
        os.environ["HCCL_RDMA_QPS_PER_CONNECTION"] = "99"
        job.join(1, 2)

    for error in job.run(lambda: job.join(0, 2), misconfigured, joined=False):
        assert isinstance(error, Error) and "HCCL_RDMA_QPS_PER_CONNECTION" in str(error)


def test_the_usual_variables_choose_the_lanes(job, monkeypatch):
    monkeypatch.setenv("OUTRIGGER_TRANSPORT", "tcp")
    monkeypatch.setenv("HCCL_RDMA_QPS_PER_CONNECTION", "3")
    for dump in job.run(*[lambda: count_ranks() and dist.group.WORLD.dump()] * 2):
        assert "tcp lane 2" in dump and "lane 3" not in dump


def test_torch_ucc_tls_asks_for_offload(job, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = str(deaf.getsockname()[1])
        monkeypatch.setenv("TORCH_UCC_TLS", "ucx,dpu")
        monkeypatch.setenv("XCCL_TEAM_DPU_SERVER_HOSTNAME", "127.0.0.1")
        monkeypatch.setenv("XCCL_TEAM_DPU_SERVER_PORT", port)
        monkeypatch.setenv("OUTRIGGER_CONNECT_TIMEOUT", "0.3")
        [error] = job.run(count_ranks)
    assert isinstance(error, Error) and port in str(error)


def test_another_launchers_variables_become_torchruns(job):
    def exported():
        os.environ.clear()
        os.environ.update(SLURM_PROCID="5", SLURM_NTASKS="8", SLURM_LOCALID="1", SLURM_STEP_ID="0")
        _joining.export_launch()
        assert "RANK" not in os.environ
        os.environ.update(OUTRIGGER_ROOT="node0:7000")
        _joining.export_launch()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
        return [os.environ[name] for name in names]

    assert job.run(exported, joined=False) == [["5", "8", "1", "node0", "7000"]]


def test_a_batch_script_gives_no_rank(job):
    def exported():
        os.environ.clear()
        os.environ.update(SLURM_PROCID="0", SLURM_NTASKS="8", MASTER_ADDR="node0")
        _joining.export_launch()
        return os.environ.get("RANK")

    assert job.run(exported, joined=False) == [None]


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "0"}], ids=["sbatch", "srun"])
def test_a_spawned_rank_does_not_take_its_parents_dpu(job, tmp_path, step):
    def rank(number):
        os.environ.update(step, SLURM_PROCID="0", SLURM_NTASKS="4", SLURM_LOCALID="0")
        os.environ.update(XCCL_TEAM_DPU_ENABLE="1", XCCL_TEAM_DPU_HOST_DPU_LIST=str(hosts))
        os.environ.update(MASTER_ADDR="127.0.0.1", OUTRIGGER_CONNECT_TIMEOUT="0.3")
        _joining.export_launch()
        # Only rank 1 calls a daemon before the ranks compare notes, so the error is about its own.
        if number == 0:
            os.environ.update(XCCL_TEAM_DPU_ENABLE="0")
        job.join(number, 2)

    with socket.socket() as first, socket.socket() as second:
        for deaf in first, second:
            deaf.bind(("127.0.0.1", 0))
        dpus = [f"127.0.0.1:{deaf.getsockname()[1]}" for deaf in (first, second)]
        (hosts := tmp_path / "hosts").write_text(f"{socket.gethostname()} {' '.join(dpus)}")
        errors = job.run(lambda: rank(0), lambda: rank(1), joined=False)
    assert dpus[1] in str(errors[1])


def test_an_inherited_local_rank_goes_with_the_inherited_rank():
    # Without PyTorch, which takes long to import.
    code = """if True:
        import os
        from outrigger._native import local_rank
        assert (local_rank(1, 2), local_rank(1, 8), local_rank(5, 8)) == (0, 1, 5)
        os.environ["LOCAL_RANK"] = "3"
        assert local_rank(5, 8) == 3"""
    place = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | place, check=True)


def test_a_misspelt_variable_is_every_ranks_error(job):
    def misspelt():
        os.environ["OUTRIGGER_TIMOUT"] = "5"
        job.join(1, 2)

    for error in job.run(lambda: job.join(0, 2), misspelt, joined=False):
        assert isinstance(error, Error) and "did you mean OUTRIGGER_TIMEOUT?" in str(error)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
@pytest.mark.parametrize("own_name", ["10.7.1.1", "localhost"])
def test_data_takes_the_network_that_reaches_the_store(job, monkeypatch, own_name):
    monkeypatch.delenv("OUTRIGGER_ADDR")
    second_pid, together = job.context.Value("i"), job.context.Barrier(2, timeout=60)
    new_network, payload = 0x40000000, torch.ones(1 << 18)

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    def bytes_sent():
        rows = [row.split() for row in Path("/proc/self/net/dev").read_text().splitlines()]
        return {row[0]: int(row[9]) for row in rows if row[0].startswith("eth")}

    def rank(number):
        assert ctypes.CDLL(None).unshare(new_network) == 0
        if number == 1:
            second_pid.value = os.getpid()
        together.wait()
        for link in range(2 if number == 0 else 0):
            ip(f"link add eth{link} type veth peer name eth{link} netns {second_pid.value}")
        together.wait()
        ip("link set lo up")
        for link in range(2):
            ip(f"address add 10.7.{link}.{number + 1}/24 dev eth{link}")
            ip(f"link set eth{link} up")
        together.wait()
        store = f"tcp://{own_name if number == 0 else '10.7.1.1'}:29500"
        dist.init_process_group("outrigger", init_method=store, rank=number, world_size=2)
        dist.all_reduce(payload)
        together.wait()
        return bytes_sent()

    for sent in job.run(lambda: rank(0), lambda: rank(1), joined=False):
        assert sent["eth0:"] < payload.nbytes // 2 < sent["eth1:"]
