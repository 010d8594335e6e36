"""Each rank's peak memory under fully_shard, tracked and not: python -m benchmarks.sharded

The ranks are gloo processes on this machine's CPU, with one thread each.
"""

import os
import resource
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
import tyro
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import sgd_dynamics as sgd

MIB, STEPS, BATCH = 2**20, 4, 8
QUICK = {"callbacks": [sgd.callbacks.BreakEvenDetector(), sgd.callbacks.StepProbe()]}


def _train(width: int, layers: int, options: dict | None) -> tuple[int, float]:
    torch.manual_seed(0)
    x = torch.randn(BATCH * dist.get_world_size(), width)
    data = TensorDataset(x, (x[:, 0] > 0).long())
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    model = fully_shard(nn.Sequential(*map(fully_shard, blocks), nn.Linear(width, 2)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    loader = DataLoader(data, BATCH, sampler=sgd.RandomReshuffle(data))
    tracker = (
        sgd.track(model, optimizer, F.cross_entropy, loader, **options)
        if options is not None
        else None
    )
    start = time.process_time()
    for _ in range(STEPS):
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    if tracker:
        tracker.close()
    return sum(p.numel() * p.itemsize for p in model.parameters()), time.process_time() - start


def _rank(rank: int, ranks: int, folder: str, width: int, layers: int, quick: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    _train(8, 1, None)  # so that the libraries are loaded
    before = psutil.Process().memory_info().rss
    for tracked in (False, True):
        weights, seconds = _train(width, layers, (QUICK if quick else {}) if tracked else None)
        more = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        cells = f"rank {rank} of {ranks}", "tracked" if tracked else "plain", f"{seconds:.1f} s"
        shards = f"{more / MIB:.0f} MiB, {more * ranks / weights:.0f} shards of the weights"
        print(
            f"| {weights / MIB:.0f} MiB of weights | {' | '.join(cells)} | {shards} |", flush=True
        )
    dist.barrier()
    os._exit(0)  # Device meshes keep gloo's threads, which may abort an orderly exit.


def main(
    ranks: tuple[int, ...] = (1, 2), width: int = 512, layers: int = 8, quick: bool = False
) -> None:
    """A tanh network takes full-batch AdamW steps, and the first and the last are measured.

    With `quick`, only sharpness and the step probe are.
    """
    # Freed blocks then go back to the system at once, so that the peak is that of live tensors.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": "65536"}
    for count in ranks:
        with tempfile.TemporaryDirectory() as folder:
            mp.start_processes(
                _rank, (count, folder, width, layers, quick), count, start_method="forkserver"
            )


if __name__ == "__main__":
    tyro.cli(main)
