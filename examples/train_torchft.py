"""Trains three replicas with torchft on Outrigger, on loopback, while killing and restarting them.

RUST_LOG=error python examples/train_torchft.py [--seed 0] [--kills 3] [--gloo]
"""

import argparse
import ctypes
import hashlib
import multiprocessing
import os
import random
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import torch
import torchft
from torch import nn
from torch._C._distributed_c10d import TCPStore
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer, ManagerServer

from outrigger.torchft import ProcessGroupOutrigger

REPLICAS, HOST, TIMEOUT = 3, "127.0.0.1", timedelta(seconds=3)


class Report(ctypes.Structure):
    """What a replica and the supervisor tell each other, in shared memory."""

    _fields_ = [
        ("step", ctypes.c_int),
        ("participants", ctypes.c_int),
        ("should_stop", ctypes.c_bool),
    ]


def manager_of(replica: int, lighthouse: str, port: int, group: Any, model: nn.Module) -> Any:
    # torchft's own choice is to listen on every interface.
    def on_loopback(**options: Any) -> ManagerServer:
        return ManagerServer(**{**options, "bind": f"{HOST}:0"})

    with mock.patch("torchft.manager.ManagerServer", on_loopback):
        return torchft.Manager(
            pg=group,
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
            # An optimizer that has state, such as Adam, belongs in these too.
            state_dict=model.state_dict,
            load_state_dict=model.load_state_dict,
            min_replica_size=2,
            replica_id=f"replica{replica}",
            rank=0,
            world_size=1,
            store_addr=HOST,
            store_port=port,
            hostname=HOST,
            lighthouse_addr=lighthouse,
        )


def train(replica: int, lighthouse: str, report: Report, use_gloo: bool) -> None:
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = TCPStore(HOST, port, 1, True, master_listen_fd=listener.detach())
    group = torchft.ProcessGroupGloo(TIMEOUT) if use_gloo else ProcessGroupOutrigger(TIMEOUT)

    # Every process starts from other weights, and gets the right ones from a peer.
    torch.manual_seed(os.getpid())
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 1))
    manager = manager_of(replica, lighthouse, store.port, group, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def loss_on(inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))

    first_loss = loss_on(torch.randn(1024, 16)).item()
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        torch.autograd.backward(loss_on(torch.randn(64, 16)))
        # The wish to stop travels with the gradients, so that all stop after the same step.
        stop = torch.tensor([float(report.should_stop)])
        tensors = [stop, *(parameter.grad for parameter in model.parameters())]
        for work in [manager.allreduce(tensor) for tensor in tensors]:
            work.wait()
        if manager.should_commit():
            optimizer.step()
            report.step, report.participants = manager.current_step(), manager.num_participants()
            if stop:
                break

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
    losses = f"loss {first_loss:.3f} -> {loss_on(torch.randn(1024, 16)).item():.3f}"
    digest = hashlib.sha256(weights).hexdigest()[:16]
    print(f"replica {replica}: step {report.step}, {losses}, weights {digest}\n", end="")
    group.shutdown()
    manager.shutdown()


def supervise(seed: int, kills: int, use_gloo: bool) -> None:
    server = LighthouseServer(
        f"{HOST}:0", 2, join_timeout_ms=10_000, quorum_tick_ms=10, heartbeat_timeout_ms=1000
    )
    lighthouse = f"http://{HOST}:{server.address().rpartition(':')[2]}"
    # With the imports done beforehand, a restart is quick.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["outrigger.torchft", "torch._dynamo"])
    reports = [context.RawValue(Report) for _ in range(REPLICAS)]

    def start(replica: int) -> BaseProcess:
        reports[replica].participants = 0
        arguments = replica, lighthouse, reports[replica], use_gloo
        process = context.Process(target=train, args=arguments, daemon=True)
        process.start()
        return process

    def wait_until(is_true: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not is_true():
            if time.monotonic() > deadline:
                raise TimeoutError("training has stalled")
            time.sleep(0.002)

    def wait_for(participants: int, steps: int = 0) -> None:
        """Until that many replicas train together, and have then taken more steps."""
        wait_until(lambda: sum(r.participants == participants for r in reports) >= participants)
        goal = max(r.step for r in reports) + steps
        wait_until(lambda: max(r.step for r in reports) >= goal)

    processes = [start(replica) for replica in range(REPLICAS)]
    dice = random.Random(seed)
    for _ in range(kills):
        wait_for(REPLICAS, steps=dice.randrange(5, 20))
        time.sleep(dice.uniform(0, 0.02))  # To land anywhere in a step.
        victim, killed_at = dice.randrange(REPLICAS), time.monotonic()
        processes[victim].kill()
        processes[victim].join()
        reports[victim].participants = 0
        wait_for(REPLICAS - 1)
        print(
            f"killed replica {victim}: the others went on in {time.monotonic() - killed_at:.2f} s"
        )
        processes[victim] = start(victim)
    wait_for(REPLICAS, steps=30)
    reports[0].should_stop = True
    wait_until(lambda: not any(process.is_alive() for process in processes))
    server.shutdown()
    if any(process.exitcode for process in processes):
        raise SystemExit("a replica failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses whom to kill, and when")
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--gloo", action="store_true", help="use Gloo, for comparison")
    options = parser.parse_args()
    os.environ.update(OUTRIGGER_ADDR=HOST, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    supervise(options.seed, options.kills, options.gloo)
