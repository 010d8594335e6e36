"""Training runs on a sharded model, which each of two gloo processes makes."""

import os
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import sgd_dynamics as sgd
from tests.tracker.training import dataset


class Network(nn.Module):
    """Widths of 5 and 3 make the shards uneven, and the gain has none on the second rank."""

    def __init__(self, middle, checkpointed=False):
        super().__init__()
        torch.manual_seed(2)
        self.first = nn.Sequential(nn.Linear(4, 5), *(make() for make in middle))
        self.last, self.gain = nn.Linear(5, 3), nn.Parameter(torch.ones(1))
        self.checkpointed = checkpointed

    def forward(self, x):
        x = checkpoint(self.first, x, use_reentrant=False) if self.checkpointed else self.first(x)
        return self.last(x) * self.gain


class HalfDetached(nn.Module):
    def forward(self, x):
        return x * x.detach().tanh()


@dataclass
class Case:
    middle: tuple = (nn.Tanh,)
    n: int = 24  # Three batches, so that a rank has none in the last round.
    batch_size: int = 8
    steps: int = 1  # With one, only the start is measured.
    accumulate: int = 1
    divides: bool = True
    reduction: str = "mean"
    adam: bool = False
    lr: float = 0.5
    clip: float | None = None
    half: bool = False
    reshard: bool = True
    checkpointed: bool = False
    replicated: bool = False
    options: dict = field(default_factory=dict)

    def loss(self, output, target):
        return F.cross_entropy(output, target, reduction=self.reduction)


TOP = [sgd.callbacks.HessianEigenvalues(k=1)]
TRACES = [
    *TOP,
    sgd.callbacks.FisherTrace(),
    sgd.callbacks.CovarianceSpectrum(),
    sgd.callbacks.HessianTrace(),
]
CASES = {
    "adam": Case(
        steps=2, adam=True, lr=0.05, half=True, clip=0.1, options={"every": 2, "accuracy": 0.1}
    ),
    "kinks": Case((nn.ReLU,), n=16, reshard=False, checkpointed=True),
    "sampled": Case(n=20_000, batch_size=128, options={"callbacks": TRACES, "accuracy": 0.1}),
    "noisy": Case(
        (lambda: nn.BatchNorm1d(5, affine=False), nn.Dropout, nn.Tanh),
        n=32,
        steps=4,
        accumulate=2,
        adam=True,
        lr=0.05,
        half=True,
        reshard=False,
        options={"examples": None, "callbacks": [*TOP, sgd.callbacks.StepProbe(every=3)]},
    ),
    "sums": Case(
        n=44,
        accumulate=2,
        divides=False,
        reduction="sum",
        lr=0.02,
        replicated=True,
        options={"callbacks": TOP},
    ),
    "probed": Case(n=16, options={"callbacks": [sgd.callbacks.StepProbe(every=1, pooled=1)]}),
    "detached": Case((HalfDetached,), n=16, options={"callbacks": TOP}),
}


def sharded(case):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, shape = Network(case.middle, case.checkpointed), (2, 1) if case.replicated else (2,)
    options = {
        "mesh": init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard")[-len(shape) :]),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16 if case.half else None, torch.float32),
    }
    fully_shard(model.first, reshard_after_forward=case.reshard, **options)
    return fully_shard(model, **options)


def whole(tensors):
    return torch.cat([tensor.detach().full_tensor().flatten() for tensor in tensors])


def train(case, tracked, log_dir=None, loop_factor=1):
    model, data = sharded(case), dataset(case.n)
    weights = list(model.parameters())
    optimizer = (torch.optim.AdamW if case.adam else torch.optim.SGD)(weights, case.lr)
    loader = DataLoader(data, case.batch_size, sampler=sgd.RandomReshuffle(data))
    torch.manual_seed(dist.get_rank())
    options = {"log_dir": log_dir, **case.options}
    tracker = tracked and sgd.track(model, optimizer, case.loss, loader, **options)
    batches, losses, norms = (batch for _ in range(9) for batch in loader), [], []
    for step in range(case.steps):
        optimizer.zero_grad()
        for turn in range(case.accumulate):
            model.set_requires_gradient_sync(turn == case.accumulate - 1)
            x, y = next(batches)
            loss = case.loss(model(x).float(), y) * loop_factor
            (loss / (case.accumulate if case.divides else 1)).backward()
        losses.append(float(loss.detach()))
        norms.append(float(whole(p.grad for p in weights).norm()))
        if case.clip:
            nn.utils.clip_grad_norm_(weights, case.clip)
        before = whole(weights)
        if tracker and step == case.steps - 1:
            tracker.observe(batch=(x, y))
        optimizer.step()
    with torch.no_grad():  # This leaves the root's weights gathered.
        model(x)
    if tracker:
        tracker.close(measure=case.steps > 1)
    result = {"before": before, "weights": whole(weights), "losses": losses, "norms": norms}
    result["rest"] = [
        whole(p.grad for p in weights),
        *model.buffers(),
        torch.get_rng_state(),
        model(x).detach(),
    ]
    if case.adam:
        result["squares"] = whole(optimizer.state[p]["exp_avg_sq"] for p in weights)
    if tracker:
        result |= {"records": tracker.records, "state": tracker.state_dict()}
    return result


def refusal(function):
    try:
        function()
    except ValueError as error:
        return str(error)
    return ""


def refusals():
    case = Case(options={"callbacks": TOP})
    model, data = sharded(case), dataset().tensors
    optimizer = torch.optim.SGD(model.parameters())

    def track(model=model, **options):
        sgd.track(model, optimizer, case.loss, data, batch_size=8, **options)

    return {
        "Landscape cannot": refusal(lambda: track(callbacks=[sgd.callbacks.Landscape()])),
        "All ranks must": refusal(lambda: track(distributed=False)),
        "1.weight is trained but not": refusal(
            lambda: track(nn.Sequential(model, nn.Linear(3, 3)))
        ),
        "only by track": refusal(lambda: sgd.Objective(model, case.loss, data)),
        "but loss_fn gives": refusal(lambda: train(case, True, loop_factor=5)),
    }


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {"refusals": refusals()}
    for name, case in CASES.items():
        results[name] = train(case, True, folder / name) | {"untracked": train(case, False)}
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.barrier()
    os._exit(0)  # Device meshes keep gloo's threads, which may abort an orderly exit.
