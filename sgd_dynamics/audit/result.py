"""What an audit found: its numbers, its verdict and its figure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from sgd_dynamics import plotting
from sgd_dynamics.audit.repeats import Repeats
from sgd_dynamics.linalg import Estimate
from sgd_dynamics.seeds import numpy_generator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Where harm begins on CIFAR-10 in `sgd-dynamics reproduce order-quality`. MNIST bears more.
WARNING_LEVEL = 2.7
BUFFER_TARGET = 2.0
# No buffer changes R over windows far longer than itself, and SGD has moved on by then.
JUDGED_BATCHES = 32
# A ratio differs from 1 if it does so by this many standard errors, and by a tenth.
_ERRORS, _MARGIN = 3.0, 0.1
# Padding the ranks to one length copies a few examples.
_COPIES = 0.05
_LEVELLED, _RISING = 0.8, 1.25


def judged_window(windows: Iterable[int]) -> int:
    return max(width for width in windows if width <= JUDGED_BATCHES)


@dataclass(frozen=True, kw_only=True)
class OrderAudit:
    """`variance_ratio[w]` is R(w): 1 for a uniform shuffle, more for a poorly mixed order.

    `curve` holds R at 1, 2, 4, … batches, whichever windows were asked for. `batch_size` and
    `examples` count all ranks. `buffer` is the size of a further shuffle buffer that would be
    enough: 0 if none is needed, and None if only a full shuffle would do.
    """

    variance_ratio: dict[int, Estimate]
    curve: dict[int, Estimate]
    batch_size: float
    batches: int
    examples: int
    whole_epoch: bool
    buffer: int | None
    repeats: Repeats

    @property
    def effective_batch_size(self) -> Estimate:
        """b/R(1): the size of a uniformly drawn batch that is as noisy as one of these."""
        ratio = self.curve[1]
        if not ratio.value:
            return Estimate(np.inf)
        size = self.batch_size / ratio.value
        return Estimate(size, size * ratio.stderr / ratio.value)

    @property
    def judged(self) -> tuple[int, Estimate]:
        """The window of at most 32 batches with the largest ratio, and that ratio."""
        short = {w: ratio for w, ratio in self.curve.items() if w <= JUDGED_BATCHES}
        return max(short.items(), key=lambda item: item[1].value)

    @property
    def poorly_mixed(self) -> bool:
        """Whether the judged ratio is above the warning level, and clearly above 1."""
        return self.judged[1].value > WARNING_LEVEL and self._correlated

    @property
    def correlation_length(self) -> Estimate:
        """The window, in batches, at which R − 1 reaches 80% of its peak; 0 if R stays at 1."""
        if not self._correlated:
            return Estimate(0.0)
        values, errors = np.array([(r.value, r.stderr) for r in self.curve.values()]).T

        def levels_at(ratios: np.ndarray) -> float:
            # The few longest windows would often set the peak by chance.
            peak = ratios[np.argmax(ratios - 2 * errors)] - 1
            excess = np.maximum.accumulate(ratios - 1)
            return float(np.interp(_LEVELLED * peak, excess, list(self.curve)))

        draws = values + errors * numpy_generator(0).standard_normal((200, len(values)))
        return Estimate(levels_at(values), float(np.std([*map(levels_at, draws)])))

    @property
    def _correlated(self) -> bool:
        # A variance's error grows with its value, so the distance from 1 is taken in logarithms.
        return any(
            r.value > 1 + _MARGIN and np.log(r.value) > _ERRORS * r.stderr / r.value
            for r in self.curve.values()
        )

    def __str__(self) -> str:
        shown = dict(sorted({**self.curve, **self.variance_ratio}.items()))
        table = [f"{'Window (batches)':>16}  Gradient variance, against a uniform shuffle"]
        table += [f"{width:>16,}  {_plus_minus(ratio)}" for width, ratio in shown.items()]
        size = f"{self._size()} Read {self.examples:,} examples in {self.batches:,} batches."
        words = [fill(text, 100) for text in (*self._mixing(), *self._repeats())]
        return "\n\n".join([*words, "\n".join(table), fill(size, 100)])

    def _size(self) -> str:
        size = self.effective_batch_size
        same = abs(size.value - self.batch_size) <= _ERRORS * size.stderr
        return (
            f"Effective batch size: {_plus_minus(size)}. A random batch of that size is as noisy "
            f"as yours of {self.batch_size:,.0f}{', so the two do not clearly differ' * same}."
        )

    def _mixing(self) -> Iterator[str]:
        width, ratio = self.judged
        varies = (
            f"over {width} batch{'es' * (width > 1)}, the gradient varies {_plus_minus(ratio)} "
            f"times as much as under a uniform shuffle (the warning level is {WARNING_LEVEL:g})."
        )
        one = self.curve[1]
        if self.poorly_mixed:
            yield f"The order is poorly mixed: {varies} {self._lasting()}"
            yield self._cure()
        elif self._correlated:
            yield f"The order is not uniform, but unlikely to hurt: {varies} {self._lasting()}"
        elif ratio.value > WARNING_LEVEL:
            yield f"Too few batches were read to judge the order: {varies}"
        elif one.value < 1 - max(_MARGIN, _ERRORS * one.stderr):
            yield "The order is well mixed, and its batches are more balanced than a shuffle's."
        else:
            yield "The order is well mixed: its gradients cannot be told from a uniform shuffle's."
        if not self.whole_epoch:
            yield (
                f"This covers only the first {self.batches:,} batches, set against a shuffle of "
                "those same examples. If later data differs from them, the order is worse than "
                "shown. Raise batches= to read more."
            )

    def _lasting(self) -> str:
        *shorter, longest = (ratio.value for ratio in self.curve.values())
        steps = self.correlation_length.value
        examples = f"{float(f'{steps * self.batch_size:.2g}'):,.0f}"
        if steps > max(self.curve) / 2 or longest > _RISING * max(shorter, default=0):
            return f"Similar examples arrive in stretches of {examples} or more."
        return f"Similar examples arrive in stretches of about {examples}."

    def _cure(self) -> str:
        if self._copied(self.repeats.within_rank) or self._copied(self.repeats.across_ranks):
            return "Remove the copies described below first, and audit again."
        full = "Shuffle the examples once before storing them, or read them with shuffle=True."
        if self.buffer is None:
            return f"{full} No buffer smaller than the data that was read would be enough."
        several = self.buffer > 2 * self.correlation_length.value * self.batch_size
        why = " A buffer must hold several stretches to mix them." * several
        return (
            f"{full} Otherwise add a shuffle buffer of {self.buffer:,} examples, or enlarge yours "
            f"by that many (in WebDataset, its initial= too), and audit again.{why}"
        )

    def _copied(self, share: Estimate) -> bool:
        return share.value > _COPIES and not self.repeats.replacement

    def _repeats(self) -> Iterator[str]:
        found = self.repeats
        if self._copied(found.within_rank):
            yield f"Examples are repeated: {found.within_rank.value:.0%} are copies of others. " + (
                f"If the stream is not split, each of the {found.stream_workers} workers reads all "
                "of it. Give each its own part, using torch.utils.data.get_worker_info()."
                if found.stream_workers > 1
                else "Unless you draw with replacement or loop on purpose, remove the duplicates."
            )
        if self._copied(found.across_ranks):
            yield (
                f"Examples are repeated across ranks: {found.across_ranks.value:.0%} are copies of "
                "another rank's. Use a DistributedSampler with one seed on all ranks, or split the "
                "stream by rank."
            )
        if found.each_epoch:
            yield "The order repeats each epoch. " + (
                f"To shuffle anew, your loop must call {found.sets_epoch}.set_epoch(epoch) before "
                "each one. If it does, ignore this."
                if found.sets_epoch
                else "Unless you mean that, shuffle each epoch with a new seed."
            )
        elif found.each_epoch is None:
            yield "The loader can be read only once, so its next epoch was not compared."
        elif not found.recognised:
            yield (
                "No example was recognised in the next epoch. If the stream augments at random, "
                "pass ids= so that copies can be found."
            )

    def plot(self) -> "Figure":
        """R against the window's length, with two standard errors."""
        from matplotlib.ticker import LogLocator

        fig, ax = plotting.figure(panel=(5.4, 3.6))
        widths = list(self.curve)
        values, errors = np.array([(r.value, r.stderr) for r in self.curve.values()]).T
        ax.errorbar(widths, values, 2 * errors, marker="o", capsize=3, label="this order")
        ax.axhline(1, color=plotting.BLACK, linewidth=1, label="uniform shuffle")
        warning = {"color": plotting.VERMILION, "linestyle": "--", "label": "warning level"}
        ax.hlines(WARNING_LEVEL, 1, max(2, judged_window(widths)), **warning)
        ax.set_xscale("log", base=2)
        ax.set_xticks(widths, [f"{width:,}" for width in widths])
        ax.set(yscale="log", xlabel="window (batches)", ylabel="gradient variance ratio")
        ax.set_ylim(max(1e-3, min(0.5, values.min() / 2)), 2 * max(WARNING_LEVEL, values.max()))
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:,g}")
        ax.minorticks_off()
        plotting.legend(ax)
        return fig


def _plus_minus(estimate: Estimate) -> str:
    digits = 0 if estimate.stderr >= 3 else 1 if estimate.stderr >= 0.3 else 2
    return f"{estimate.value:,.{digits}f} ± {estimate.stderr:,.{digits}f}"
