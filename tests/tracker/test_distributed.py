"""Two gloo processes on loopback give the numbers of one."""

import gc
import os
import warnings
import weakref
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # loaded later, it would keep the group and its threads alive
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import sgd_dynamics as sgd
from tests.ranks import on_two_ranks
from tests.tracker.training import dataset, loader, network, train


def run(log_dir, ranks, reduction):
    model = network(dtype=torch.float64)
    model = DistributedDataParallel(model) if ranks > 1 else model
    batches = loader(dataset(96, torch.float64), batch_size=8 // ranks)
    optimizer = torch.optim.SGD(model.parameters(), 2.0 if reduction == "mean" else 0.5)

    def loss_fn(output, target):
        # DDP averages the ranks' sums, so one process must halve its own to match.
        scale = 1 if reduction == "mean" else ranks / 2
        return scale * F.cross_entropy(output, target, reduction=reduction)

    options = {"every": 6, "examples": 32, "log_dir": log_dir / f"{reduction}-{ranks}"}
    with sgd.track(model, optimizer, loss_fn, batches, **options) as tracker:
        train(model, optimizer, batches, loss_fn=loss_fn)
    return tracker.records


def drawn(ranks):
    model = network(dtype=torch.float64)
    model = DistributedDataParallel(model) if ranks > 1 else model
    batches = loader(dataset(5000, torch.float64), batch_size=128 // ranks)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sgd.track(model, optimizer, F.cross_entropy, batches, accuracy=0.04) as tracker:
        return tracker.measure()


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    records = {reduction: run(folder, 2, reduction) for reduction in ("mean", "sum")}
    torch.save(records, folder / f"rank-{rank}.pt")
    torch.save(drawn(2), folder / f"drawn-{rank}.pt")
    group = weakref.ref(dist.group.WORLD)
    gc.collect()
    dist.destroy_process_group()
    assert group() is None


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback")
def test_two_ranks_agree_with_one_process(tmp_path):
    on_two_ranks(rank_main, tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert first == second
    ours, other = (torch.load(tmp_path / f"drawn-{rank}.pt") for rank in range(2))
    assert ours == other and ours["probe/examples"] < 5000
    alone = drawn(1)
    for key in ("hessian/lambda_1", "fisher/trace", "covariance/trace", "probe/loss"):
        assert ours[key] == pytest.approx(alone[key], abs=4 * alone[f"{key}_stderr"])
    for reduction, records in first.items():
        written = sgd.load_run(tmp_path / f"{reduction}-2")
        assert written.records == records
        assert (written.setting.batch_size, written.setting.steps_per_epoch) == (8, 12)
        assert len(list(written.path.glob("*tfevents*"))) == 1
        assert any("verified/examples" in record for record in records)
        alone = run(tmp_path, 1, reduction)
        for key in ("probe/loss", "covariance/trace", "stability/batch_sharpness"):
            assert records[-1][key] == pytest.approx(alone[-1][key], rel=1e-9)
        for ours, record in zip(records, alone, strict=True):
            # That error is taken from one rank's batches: eight of them here, and four there.
            assert 0.1 < ours.pop("probe/loss_stderr") / record.pop("probe/loss_stderr") < 10
            assert ours == pytest.approx(record, rel=1e-6)


def failing_on_one_rank(rank):
    """Each callback fails on the second rank alone: before, amid and after collective work."""
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.3)

    def fail(context):
        if rank and context.step == 3:
            raise torch.OutOfMemoryError("no room")

    def amid(context):
        context.hessian.top(1)
        fail(context)
        return {"amid": context.fisher.trace()}

    def after(context):
        trace = context.trace("covariance")
        fail(context)
        return {"after": trace}

    callbacks = [fail, amid, after, sgd.callbacks.HessianEigenvalues(k=1)]
    batches = loader(dataset(96), batch_size=4)
    with sgd.track(model, optimizer, F.cross_entropy, batches, every=3, callbacks=callbacks) as t:
        for index, (x, y) in enumerate(batches, 1):
            with nullcontext() if index % 2 == 0 else model.no_sync():
                (F.cross_entropy(model(x), y) / 2).backward()
            if index % 2 == 0:
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
                optimizer.step()
                optimizer.zero_grad()
    return {"run": t.run.state_dict() | {"seconds": None}, "norm": norm}


def summed_by_hand(divisor):
    """The first loss that is measured in a loop without DDP, which adds up the ranks' gradients."""
    model, batches = network(), loader(dataset(96), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    with sgd.track(model, optimizer, F.cross_entropy, batches, callbacks=[]) as tracker:
        for x, y in batches:
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) / divisor).backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
            optimizer.step()
    assert tracker.run.doubts == []
    return tracker.records[0]["probe/loss"]


def failing_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, rank=rank, world_size=2)
    with warnings.catch_warnings(action="ignore"):
        results = failing_on_one_rank(rank) | {"by hand": [summed_by_hand(2), summed_by_hand(1)]}
    torch.save(results, folder / f"rank-{rank}.pt")
    gc.collect()
    dist.destroy_process_group()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback")
def test_ranks_agree_on_a_failure_and_on_what_they_watched(tmp_path):
    on_two_ranks(failing_main, tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert first == second
    x, y = dataset(96).tensors
    loss = F.cross_entropy(network()(x), y).item()
    assert first["by hand"] == pytest.approx([loss, 2 * loss], rel=1e-5)
    run = first["run"]
    _, failed, last = run["records"]
    for name in ("fail", "amid", "after"):
        assert failed[f"error/{name}"] == "RankError: On rank 1, OutOfMemoryError: no room"
        assert name not in failed and f"error/{name}" not in last
    assert failed["hessian/converged"] and last["step"] == 6 and "amid" in last
    assert run["setting"]["batch_size"] == 16 and not any("descends" in n for n in run["notes"])
    (row,) = run["watched"]
    assert row["steps/clipped"] == 1 and row["steps/gradient_norm_max"] >= first["norm"] * 0.999
