"""Runs a function on two ranks."""

import torch.multiprocessing as mp


def on_two_ranks(main, folder):
    """Calls `main(rank, folder)` in forks of one clean process, which has PyTorch imported."""
    mp.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "sgd_dynamics.tracker"])
    mp.start_processes(main, (folder,), nprocs=2, start_method="forkserver")
