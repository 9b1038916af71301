"""A whole interpreter, from its start to its exit."""

import subprocess
import sys

import pytest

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

IN_FLIGHT = """
import os, sys, time, torch, torch.distributed as dist, outrigger.torch

path, how = sys.argv[1:]
child = os.fork()
rank = 0 if child else 1
dist.init_process_group("outrigger", init_method=f"file://{path}", rank=rank, world_size=2)
dist.barrier()
tensors = [torch.ones(1 << 20) for _ in range(3)]
if rank == 1:
    dist.all_reduce(tensors[0], async_op=True)
    kept = dist.isend(tensors[1], 0)
    dist.barrier(async_op=True).get_future().then(lambda _: dist.all_reduce(tensors[2]))
    if how == "destroy":
        dist.destroy_process_group()
        os._exit(0)
    assert how != "raise"
else:
    # Long enough for a rank that does not wait to have gone.
    time.sleep(2)
    try:
        if how == "raise":
            dist.recv(tensors[1], 1, tag=1)
        dist.all_reduce(tensors[0])
        dist.recv(tensors[1].zero_(), 1)
        dist.barrier()
        dist.all_reduce(tensors[2])
        print([tensor.unique().item() for tensor in tensors], "status", os.waitpid(child, 0)[1])
        dist.barrier()
    except outrigger.torch.Error as error:
        print(error)
"""


@pytest.mark.parametrize("how", ["destroy", "exit", "raise"])
def test_a_rank_that_leaves_with_calls_in_flight(tmp_path, how):
    command = [sys.executable, "-c", IN_FLIGHT, tmp_path / "store", how]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    if how == "raise":
        assert "rank 1 aborted: it ended with an exception" in ended.stdout
    else:
        assert "[2.0, 1.0, 2.0] status 0\n" in ended.stdout and "rank 1 left" in ended.stdout


LATE_PEER = """
import os, sys, time, torch, torch.distributed as dist, outrigger.torch

path, how = sys.argv[1:]
child = os.fork()
rank = 0 if child else 1
dist.init_process_group("outrigger", init_method=f"file://{path}", rank=rank, world_size=2)
group, tensor = dist.new_group(), torch.full((1 << 20,), 1.0 + rank)
dist.barrier()
if rank == 0:
    if how == "subgroup":
        dist.barrier()
    # Longer than any grace that closing gives.
    time.sleep(6)
    dist.all_reduce(tensor) if how == "except" else dist.send(tensor, 1, group)
    assert os.waitpid(child, 0)[1] == 0
elif how == "except":
    dist.all_reduce(tensor, async_op=True)
    try:
        raise KeyError
    except KeyError:
        dist.destroy_process_group()
else:
    work = dist.irecv(tensor, 0, group)
    if how == "subgroup":
        dist.destroy_process_group(group)
        dist.barrier()
    if how != "exit":
        dist.destroy_process_group()
        os._exit(not tensor.eq(1).all())
"""


def test_a_late_peers_call_completes_however_a_rank_closes(tmp_path):
    ranks = {
        how: subprocess.Popen([sys.executable, "-c", LATE_PEER, tmp_path / how, how])
        for how in ["destroy", "subgroup", "except", "exit"]
    }
    try:
        statuses = {how: rank.wait(120) for how, rank in ranks.items()}
    finally:
        for rank in ranks.values():
            rank.kill()
    assert statuses == dict.fromkeys(ranks, 0)


def test_an_exit_with_an_error_does_not_wait_for_a_peer_that_is_busy_elsewhere(tmp_path):
    script = """
import os, sys, torch, torch.distributed as dist, outrigger.torch

child = os.fork()
dist.init_process_group("outrigger", f"file://{sys.argv[1]}", rank=int(not child), world_size=2)
dist.barrier()
if child:
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
else:
    dist.irecv(torch.ones(1), 0), dist.all_reduce(torch.ones(1), async_op=True)
    sys.exit(3)
"""
    command = [sys.executable, "-c", script, tmp_path / "store"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.stdout == "3\n", ended.stderr


def test_a_script_need_not_destroy_its_group(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "store"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    assert "rank 1 left after 1 collectives" in ended.stdout and "status 0" in ended.stdout


def test_param_says_what_is_wrong_with_its_checkout(tmp_path):
    command = [sys.executable, "-m", "outrigger.param", tmp_path, "--z", "1"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "has no train/comms/pt/comms.py" in ended.stderr


# Each ends a script that works on Gloo. `finish` counts the ranks, as late as it is called.
ENDINGS = {
    "an exit handler from before the import": "late.append(finish)",
    "a destructor": """
class Last:
    def __del__(self, finish=finish):
        finish()
last = Last()""",
    "a thread that outlives the main one": """
threading.Timer(0.5, finish).start()""",
    "a receive that nothing meets": "work = dist.irecv(torch.ones(3), 1 - rank); finish()",
    "a receive from any rank that nothing meets": """
work = dist.irecv(torch.ones(3)); finish(); dist.destroy_process_group()""",
    "a send that nothing meets": """
dist.isend(torch.ones(3), 1 - rank); finish(); dist.destroy_process_group()""",
    "such sends in groups that the ranks close in opposite orders": """
kept = [dist.isend(torch.ones(3), 1 - rank, it) for it in (group, dist.new_group())]; finish()
if rank == 0: dist.destroy_process_group()""",
    "a daemon thread in a receive": """
threading.Thread(target=dist.recv, args=(torch.ones(3), 1 - rank), daemon=True).start()
time.sleep(0.3); finish()""",
}

ENDING = """
import atexit, os, sys, threading, time
late = []
atexit.register(lambda: [function() for function in late])
import torch, torch.distributed as dist, outrigger.torch

def finish(tensor=torch.ones(1), write=os.write):
    group.allreduce([tensor]).get_future().then(lambda _: write(1, b"%d" % tensor.item())).wait()

rank = int(sys.argv[2])
dist.init_process_group("outrigger", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
group = dist.group.WORLD
"""


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_ends_with(tmp_path, ending):
    command = [sys.executable, "-c", ENDING + ENDINGS[ending], tmp_path / "store"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, rank], **pipes) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [("2", "")] * 2 and [rank.returncode for rank in ranks] == [0, 0]
