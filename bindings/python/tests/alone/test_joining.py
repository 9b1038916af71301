import os
import socket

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
    assert isinstance(error, Error) and "missing ranks 1, 2 of 3" in str(error)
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
        os.environ.update(SLURM_PROCID="5", SLURM_NTASKS="8", SLURM_LOCALID="1")
        _joining.export_launch()
        assert "RANK" not in os.environ
        os.environ.update(OUTRIGGER_ROOT="node0:7000")
        _joining.export_launch()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
        return [os.environ[name] for name in names]

    assert job.run(exported, joined=False) == [["5", "8", "1", "node0", "7000"]]
