"""A whole interpreter, from its start to its exit."""

import subprocess
import sys

SCRIPT = """
import os, sys, torch, torch.distributed as dist, outrigger.torch

child = os.fork()
rank = 0 if child else 1
dist.init_process_group("outrigger", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()
if rank == 0:
    try:
        dist.barrier()
    except outrigger.torch.Error as error:
        print(error)
    print("status", os.waitpid(child, 0)[1])
    dist.irecv(torch.ones(3), 1).get_future().then(lambda ended: torch.ones(1000).sum())
"""


def test_a_script_need_not_destroy_its_group(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "store"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    assert "rank 1 left after 1 collectives" in ended.stdout and "status 0" in ended.stdout


def test_param_says_what_is_wrong_with_its_checkout(tmp_path):
    command = [sys.executable, "-m", "outrigger.param", tmp_path, "--z", "1"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "has no train/comms/pt/comms.py" in ended.stderr
