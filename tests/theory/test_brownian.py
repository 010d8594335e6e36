import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import sgd_dynamics as sgd
from sgd_dynamics.samplers import SAMPLERS, EpochSampler
from sgd_dynamics.theory import EpochedBrownianMotion
from sgd_dynamics.theory.continuous_time import brownian
from sgd_dynamics.theory.continuous_time.copulas import overlap

SHUFFLES = [scheme for scheme in SAMPLERS.values() if not scheme.replacement]


class HalfTurn(EpochSampler):
    """Odd epochs start in the middle of the first epoch's order."""

    def order(self, epoch):
        return super().order(0).roll(epoch * self.n // 2)


def summed_noise_covariance(runs, period):
    """Of the running sums of n independent numbers, averaged over the given runs of orders."""
    n = runs.shape[-1]
    visits = torch.nn.functional.one_hot(runs.flatten(1), n).double().cumsum(1)
    return (visits @ visits.mT).mean(0) * period / n


@pytest.mark.parametrize(
    ("scheme", "epochs"),
    [
        (sgd.SingleShuffle, lambda a, b, c: (a, a, a)),
        (sgd.RandomReshuffle, lambda a, b, c: (a, b, c)),
        (sgd.FlipFlopSingleShuffle, lambda a, b, c: (a, a[::-1], a)),
        (sgd.FlipFlopRandomReshuffle, lambda a, b, c: (a, a[::-1], b)),
    ],
)
def test_covariance_is_that_of_summed_noise_over_all_orders(scheme, epochs):
    choices = itertools.product(itertools.permutations(range(3)), repeat=3)
    runs = torch.tensor([epochs(*choice) for choice in choices])
    motion = EpochedBrownianMotion(scheme, period=0.7)
    times = motion.times(3, 3)[1:]
    assert_close(motion.covariance(times[:, None], times), summed_noise_covariance(runs, 0.7))


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("scheme", [*SAMPLERS.values(), HalfTurn])
def test_paths_have_the_stated_covariance(scheme, pinned):
    motion = EpochedBrownianMotion(scheme, period=2.0, dim=100, pinned=pinned)
    paths = motion.sample(epochs=3, steps_per_epoch=4, paths=200)
    assert paths.shape == (200, 13, 100)
    draws = paths.permute(1, 0, 2).flatten(1)
    times = motion.times(3, 4)
    expected = motion.covariance(times[:, None], times)
    variances = expected.diagonal()
    stderr = ((variances[:, None] * variances + expected**2) / draws.shape[1]).sqrt()
    assert ((draws @ draws.T / draws.shape[1] - expected).abs() <= 4.5 * stderr + 1e-12).all()


def test_paths_and_coordinates_are_independent():
    paths = EpochedBrownianMotion(sgd.RandomReshuffle, dim=2).sample(1, 5000, paths=2)
    steps = paths.diff(dim=1).transpose(0, 1).flatten(1)
    assert_close(steps.T.corrcoef(), torch.eye(4).double(), atol=0.06, rtol=0)


def test_bridges_repeat_and_reverse_exactly():
    same = EpochedBrownianMotion(sgd.SingleShuffle, 3.0).bridges(3, 10, paths=2)
    assert_close(same[:, 2], same[:, 0])
    assert not same[:, :, [0, -1]].any()
    flipped = EpochedBrownianMotion(sgd.FlipFlopRandomReshuffle).bridges(4, 10, paths=2)
    assert_close(flipped[:, 1::2], -flipped[:, ::2].flip(2))
    assert not torch.allclose(flipped[:, 2], flipped[:, 0])


@given(st.sampled_from([*SHUFFLES, HalfTurn]), st.integers(1, 9), st.floats(0.01, 100))
def test_every_epoch_rises_by_the_same_amount(scheme, steps, period):
    motion = EpochedBrownianMotion(scheme, period, dim=2, seed=steps)
    rises = motion.sample(4, steps, paths=3)[:, ::steps].diff(dim=1)
    assert_close(rises, (period * motion.slope(3))[:, None].expand_as(rises))


def test_seeded_and_extended_by_more_epochs():
    state = torch.get_rng_state()
    for scheme in sgd.RandomReshuffle, HalfTurn:
        motion = EpochedBrownianMotion(scheme, seed=4)
        assert torch.equal(motion.sample(2, 6, 3), motion.sample(5, 6, 3)[:, :13])
        other = EpochedBrownianMotion(scheme, seed=5)
        assert not torch.equal(motion.sample(2, 6, 3), other.sample(2, 6, 3))
    assert torch.equal(state, torch.get_rng_state())


def test_an_endless_stream_starts_as_the_sample_does():
    motion = EpochedBrownianMotion(sgd.FlipFlopRandomReshuffle, dim=2)
    sample = motion.sample(3, 5, paths=4)
    assert_close(next(itertools.islice(motion.stream(10**15, 5, 4), 2, None)), sample[:, 10:])
    steps = itertools.islice(motion.increments(10**15, 5, 4), 15)
    assert_close(torch.stack(list(steps), dim=1), sample.diff(dim=1))


def test_an_epoch_drawn_in_blocks_is_still_a_bridge(monkeypatch):
    monkeypatch.setattr(brownian, "_BLOCK", 3 * 4000)
    path = EpochedBrownianMotion(sgd.FlipFlopSingleShuffle, pinned=True).sample(2, 10, 4000)[..., 0]
    assert_close(path[:, 10:], -path[:, :11].flip(1))
    s = torch.linspace(0, 1, 11).double()
    assert_close(path[:, :11].var(0), s * (1 - s), rtol=0.1, atol=1e-12)


@pytest.mark.parametrize("scheme", [sgd.RandomReshuffle, sgd.WithReplacement, HalfTurn])
def test_a_resolution_puts_the_same_paths_on_coarser_grids(scheme):
    motion = EpochedBrownianMotion(scheme, resolution=12)
    assert_close(motion.sample(3, 4, paths=2), motion.sample(3, 12, paths=2)[:, ::3])


def test_a_table_of_permutations():
    orders = torch.tensor([[0, 1, 2, 3], [2, 0, 3, 1], [3, 1, 0, 2]])
    motion = EpochedBrownianMotion.from_permutations(orders.tolist(), period=2.0)
    times = motion.times(3, 4)[1:]
    assert_close(motion.covariance(times[:, None], times), summed_noise_covariance(orders[None], 2))
    steps = motion.sample(4, 4)[0, :, 0].diff().view(4, 4)
    assert_close(steps, steps[0][orders[[0, 1, 2, 0]]])


def test_copulas_from_permutations_match_the_closed_forms():
    class Undescribed(sgd.FlipFlopRandomReshuffle):
        def order(self, epoch):
            return super().order(epoch)

    s, t = torch.tensor([[0.0], [0.25], [0.7], [1.0]]).double(), torch.tensor([0.1, 0.5]).double()
    motion = EpochedBrownianMotion(Undescribed)
    assert_close(motion.copula(0, 1, s, t), (s + t - 1).clamp(min=0))
    assert_close(motion.copula(1, 2, s, t), s * t, atol=2e-3, rtol=0)


@given(st.permutations(range(6)), st.permutations(range(6)), st.floats(0, 1), st.floats(0, 1))
def test_overlap_counts_shared_examples(first, second, s, t):
    def covered(order, share, example):
        return min(max(6 * share - order.index(example), 0), 1)

    expected = sum(covered(first, s, z) * covered(second, t, z) for z in range(6)) / 6
    shares = torch.tensor([s, t], dtype=torch.float64)
    measured = overlap(torch.tensor([first]), torch.tensor([second]), *shares)
    assert float(measured) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle, period=0), "period"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle, period=float("nan")), "period"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle, dim=0), "dim"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle(5)), "sampler class"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle).sample(0, 5), "epochs"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle).stream(1, 0), "steps_per_epoch"),
        (lambda: EpochedBrownianMotion(HalfTurn, resolution=8).sample(1, 3), "divide"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle).copula(0, 1, 1.5, 0), r"\[0, 1\]"),
        (lambda: EpochedBrownianMotion(sgd.SingleShuffle).covariance(-1, 0), "negative"),
        (lambda: EpochedBrownianMotion.from_permutations([0, 1]), "shape"),
        (lambda: EpochedBrownianMotion.from_permutations([[0, 0]]).sample(1, 2), "permutation"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_sample_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="Use stream"):
        EpochedBrownianMotion(sgd.SingleShuffle).sample(10**6, 1000, paths=1000)
