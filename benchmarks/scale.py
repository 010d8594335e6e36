"""Time and peak memory at scale, each in a process of its own."""

import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil
import torch
import torch.nn.functional as F

import sgd_dynamics as sgd
from benchmarks.timing import Row, once
from benchmarks.workloads import Sources
from benchmarks.workloads import workload as make_workload

GIB = 2**30
BUDGET = GIB


def _alone(function: Callable, *args: object) -> tuple:
    # A spawned process would report this one's peak memory as its own.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _solve(sources: Sources, kind: str, n: int, memory: int | None) -> tuple[float, int, float]:
    workload = make_workload(kind, sources)
    data = tuple(tensor[:n] for tensor in workload.population)
    sgd.Hessian(workload.objective()).top(1)  # so that the libraries are loaded
    before = psutil.Process().memory_info().rss
    seconds, pairs = once(
        lambda: sgd.Hessian(
            sgd.Objective(workload.model, F.cross_entropy, data, memory=memory)
        ).top(5)
    )
    return seconds, pairs.products, (_peak() - before) / GIB


def _language_model(device: str) -> tuple[float, int, float]:
    from sklearn import datasets
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(datasets.load_digits().DESCR).input_ids
    ids = torch.tensor(tokens[:256]).view(8, 32)
    objective = sgd.Objective(
        AutoModelForCausalLM.from_pretrained(name).to(device),
        lambda logits, ids: F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
        (ids, ids),
        forward=lambda model, batch: (model(batch[0]).logits, batch[1]),
    )
    seconds, pairs = once(lambda: sgd.Hessian(objective).top(3))
    if not pairs.converged:
        raise RuntimeError("The solve did not converge.")
    return seconds, pairs.products, _peak() / GIB


def rows(sources: Sources) -> Iterator[Row]:
    for kind, n, memory in (("mlp", 800, None), ("cnn", 400, None), ("cnn", 400, BUDGET)):
        small = _alone(_solve, sources, kind, n, memory)[0]
        seconds, products, peak = _alone(_solve, sources, kind, 10 * n, memory)
        budget = f"{memory // GIB} GiB" if memory else "default"
        note = f"{seconds / small:.1f}x the time, {products} products, {peak:.2f} GiB more"
        yield Row(
            "Ten times the examples", f"{kind}-{10 * n}, {budget} budget", seconds, {}, note=note
        )
    seconds, products, peak = _alone(_language_model, sources.device)
    note = f"{products} products, peak {peak:.1f} GiB"
    yield Row("Hessian top 3", "distilgpt2, 256 tokens", seconds, {}, note=note)
