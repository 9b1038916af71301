"""One rank of a launcher's job, which times Gloo's allreduce of the given number of bytes.

Rank 0 prints a JSON object for each timed call. benches/ecmp runs it.
"""

import json
import sys
import time

import torch
import torch.distributed as dist

WARM_UP, CALLS = 1, 3


def main(nbytes: int) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for call in range(WARM_UP + CALLS):
        tensor = torch.full((nbytes // 4,), float(call + rank))
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(tensor)
        slowest = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        if not tensor.eq(sum(range(call, call + ranks))).all():
            raise AssertionError("Gloo's sum is wrong")
        if rank == 0 and call >= WARM_UP:
            print(json.dumps({"time_us": 1e6 * slowest.item()}, separators=(",", ":")))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
