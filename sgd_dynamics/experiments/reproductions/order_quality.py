"""The order of the data: what a weak shuffle costs, and the staircase in the running loss.

20,000 images of MNIST and of CIFAR-10 are stored by class in shards of 500, which are shuffled. A
tanh network with two hidden layers of 128 trains for two epochs with η = 0.05 and b = 50, under
each order and three seeds. Its accuracy is the mean at five moments of the last half epoch, on
5,000 test images. Each order is audited at the initial weights.

An order hurts if it costs more than one point of accuracy on average, and something in every seed.
It is harmless if it costs at most one point. The warning level is the geometric mean of the ratios
on either side of that line on one data set, and is then tested on the other.
"""

import json
import math
from dataclasses import asdict, dataclass, replace
from statistics import fmean, geometric_mean, stdev
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sgd_dynamics import plotting
from sgd_dynamics.audit import audit_order
from sgd_dynamics.curvature import Hessian
from sgd_dynamics.experiments.analysis.seeds import number, plus_minus
from sgd_dynamics.experiments.assembly import build_loop
from sgd_dynamics.experiments.config import TrainConfig
from sgd_dynamics.experiments.data import Data, load_data
from sgd_dynamics.experiments.reproductions import Claim, Settings, _staircase
from sgd_dynamics.experiments.reproductions._runs import base_config
from sgd_dynamics.objective import Objective
from sgd_dynamics.progress import progress_bar
from sgd_dynamics.samplers import RandomReshuffle, Stratified

UNIFORM, STRATIFIED = RandomReshuffle.name, Stratified.name
# Points of test accuracy.
HARM = 1.0
# Student's t at 95% for the mean of three seeds.
T_OF_THREE = 4.3
SHARPNESS_EXAMPLES = 2000


@dataclass(frozen=True)
class Outcome:
    """One order on one data set, with a value for each seed. Accuracy is in percent."""

    accuracy: list[float]
    ratio: list[float]
    sharpness: list[float]
    advised: list[int | None]
    buffer: int | None = None


Outcomes = dict[str, Outcome]


def run(settings: Settings) -> list[Claim]:
    sizes: dict[str, Any] = {"train_size": 20_000, "width": 128, "batch_size": 50}
    sets = {"MNIST": "mnist", "CIFAR-10": "cifar10"}
    buffers, shard, seeds = [100, 1000, 2500, 5000, 7500, 10_000, 15_000], 500, 3
    if settings.quick:
        sizes = {"train_size": 200, "width": 8, "batch_size": 20}
        sets, buffers, shard, seeds = {"digits": "digits"}, [10], 20, 2
    orders: dict[str, int | None] = {f"shuffle-buffer-{b}-shard-{shard}": b for b in buffers}
    orders |= dict.fromkeys([f"block-shuffle-20-shard-{shard}", UNIFORM, STRATIFIED])

    found: dict[str, Outcomes] = {}
    stairs = {}
    for title, name in sets.items():
        base = base_config(settings, name, **sizes, lr=0.05, epochs=2, sort_by_class=True)
        base = replace(base, test_size=sizes["train_size"] // 4)
        configs = [replace(base, seed=settings.seed + seed) for seed in range(seeds)]
        data, found[title] = load_data(base, settings.device), {}
        with progress_bar(title, len(orders)) as advance:
            for order, buffer in orders.items():
                runs = [_train(replace(config, sampler=order), data) for config in configs]
                accuracy, ratio, sharpness, advised = map(list, zip(*runs, strict=True))
                found[title][order] = Outcome(accuracy, ratio, sharpness, advised, buffer)
                advance()
        stairs[title] = _staircase.measure(configs, data, settings.quick)

    saved = {t: {order: asdict(one) for order, one in by.items()} for t, by in found.items()}
    (settings.out / "outcomes.json").write_text(json.dumps(saved, indent=1), encoding="utf-8")
    _plot(found, settings)
    _staircase.plot(stairs, settings)
    claims = [_level_transfers(found, *pair) for pair in zip(found, reversed(found), strict=True)]
    for title, outcomes in found.items():
        own = [_small_buffer(outcomes), _advice(outcomes), _flatter(outcomes), _stratify(outcomes)]
        own += _staircase.claims(stairs[title])
        claims += [replace(claim, measured=f"{title}: {claim.measured}") for claim in own]
    return claims


def _train(config: TrainConfig, data: Data) -> tuple[Any, ...]:
    """Accuracy, the audit's judged ratio, the final sharpness and the advised buffer."""
    loop = build_loop(config, data)
    loader = DataLoader(TensorDataset(*data.train), loop.batch_size, sampler=loop.sampler)
    audit = audit_order(loop.model, F.cross_entropy, loader, seed=config.seed)
    assert data.test is not None
    (inputs, labels), scores = data.test, []
    for tenth in range(6, 11):
        loop.advance(round((config.epochs - 1 + tenth / 10) * loop.steps_per_epoch))
        with torch.no_grad():
            scores.append(100 * float((loop.model(inputs).argmax(1) == labels).float().mean()))
    stride = max(1, len(data.train[1]) // SHARPNESS_EXAMPLES)
    objective = Objective(loop.model, F.cross_entropy, tuple(t[::stride] for t in data.train))
    sharpness = float(Hessian(objective).top(1, tol=0.01).values[0])
    return fmean(scores), audit.judged[1].value, sharpness, audit.buffer


def _costs(outcomes: Outcomes, order: str) -> list[float]:
    pairs = zip(outcomes[UNIFORM].accuracy, outcomes[order].accuracy, strict=True)
    return [uniform - own for uniform, own in pairs]


def _hurts(outcomes: Outcomes, order: str) -> bool | None:
    costs = _costs(outcomes, order)
    return False if fmean(costs) <= HARM else True if min(costs) > 0 else None


def _ratios(outcomes: Outcomes, hurting: bool) -> list[float]:
    return [fmean(one.ratio) for name, one in outcomes.items() if _hurts(outcomes, name) is hurting]


def warning_level(outcomes: Outcomes) -> float | None:
    """Between the lowest ratio that hurts and the highest harmless one below it."""
    lowest = min(_ratios(outcomes, True), default=0)
    below = [ratio for ratio in _ratios(outcomes, False) if ratio < lowest]
    return geometric_mean([max(below), lowest]) if below else None


def _level_transfers(found: dict[str, Outcomes], source: str, target: str) -> Claim:
    expected = "A warning level set on one data set tells which orders hurt on another."
    level = warning_level(found[source])
    hurting, harmless = _ratios(found[target], True), _ratios(found[target], False)
    if level is None or not hurting:
        return Claim(expected, "No order hurt on one of the data sets.", None)
    missed, false = sum(r <= level for r in hurting), sum(r > level for r in harmless)
    return Claim(
        expected,
        f"{source} sets the level at {number(level, 2)}. On {target} it misses {missed} of "
        f"{len(hurting)} orders that hurt (lowest ratio {number(min(hurting), 2)}), and warns of "
        f"{false} of {len(harmless)} harmless ones (highest {number(max(harmless), 2)}).",
        not missed and not false,
    )


def _small_buffer(outcomes: Outcomes) -> Claim:
    name, smallest = next(iter(outcomes.items()))
    return Claim(
        "A small buffer over data stored by class costs accuracy.",
        f"{plus_minus(smallest.accuracy)}% with a buffer of {smallest.buffer} (ratio "
        f"{plus_minus(smallest.ratio)}), and {plus_minus(outcomes[UNIFORM].accuracy)}% with a full "
        f"shuffle (ratio {plus_minus(outcomes[UNIFORM].ratio)}).",
        _hurts(outcomes, name),
    )


def _advice(outcomes: Outcomes) -> Claim:
    expected = "The buffer that the audit advises is enough."
    smallest = next(iter(outcomes.values()))
    advised = [extra + (smallest.buffer or 0) for extra in smallest.advised if extra is not None]
    least = min(advised, default=math.inf)
    larger = [name for name, one in outcomes.items() if (one.buffer or 0) >= least]
    if not larger:
        return Claim(expected, "It advises more than the largest buffer that was tried.", None)
    verdicts = [_hurts(outcomes, name) for name in larger]
    return Claim(
        expected,
        f"For the smallest buffer it advises {plus_minus(advised)} examples. The next size tried, "
        f"{outcomes[larger[0]].buffer:,}, costs {plus_minus(_costs(outcomes, larger[0]))} points.",
        False if any(verdicts) else None if None in verdicts else True,
    )


def _flatter(outcomes: Outcomes) -> Claim:
    poor, uniform = next(iter(outcomes.values())).sharpness, outcomes[UNIFORM].sharpness
    return Claim(
        "A poorly mixed order acts as a smaller batch does, and so ends less sharp.",
        f"sharpness {plus_minus(poor)} with the smallest buffer, and {plus_minus(uniform)} with a "
        "full shuffle.",
        True if max(poor) < min(uniform) else False if min(poor) > max(uniform) else None,
    )


def _stratify(outcomes: Outcomes) -> Claim:
    gains = [-cost for cost in _costs(outcomes, STRATIFIED)]
    mean, margin = fmean(gains), T_OF_THREE * stdev(gains) / math.sqrt(len(gains))
    return Claim(
        "Stratified batches give a better accuracy than a uniform shuffle.",
        f"they gain {plus_minus(gains)} points, at a ratio of "
        f"{plus_minus(outcomes[STRATIFIED].ratio)}.",
        True if mean > margin else False if mean < -margin else None,
    )


def _plot(found: dict[str, Outcomes], settings: Settings) -> None:
    fig, axes = plotting.figure(len(found), 3, panel=(3.7, 2.7), squeeze=False, sharex=True)
    labels = {"accuracy": "test accuracy (%)", "ratio": "audit's ratio", "sharpness": "sharpness"}
    lines = {UNIFORM: (plotting.BLACK, "-"), STRATIFIED: (plotting.GREEN, ":")}
    for row, (title, outcomes) in zip(axes, found.items(), strict=True):
        buffered = [one for one in outcomes.values() if one.buffer]
        for ax, (key, label) in zip(row, labels.items(), strict=True):
            values = [getattr(one, key) for one in buffered]
            sizes = [one.buffer or 0 for one in buffered]
            means, spreads = [*map(fmean, values)], [*map(stdev, values)]
            plotting.band(ax, sizes, means, spreads, marker="o", label="shuffle buffer")
            for order, (colour, style) in lines.items():
                ax.axhline(fmean(getattr(outcomes[order], key)), c=colour, ls=style, label=order)
            ax.set(xscale="log", xlabel="buffer (examples)", ylabel=label, title=title)
        row[1].set_yscale("log")
        if level := warning_level(outcomes):
            row[1].axhline(level, color=plotting.VERMILION, linestyle="--", label="harm begins")
    plotting.legend(axes[0, 1], loc="center left", bbox_to_anchor=(0, 0.4))
    plotting.save(fig, settings.out / "order_quality")
