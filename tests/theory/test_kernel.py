import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgd_dynamics.theory.drift.kernel import drift_kernel, log10_abs_kernel


def exact_kernel(x_i, x_j, lr, steps):
    """The defining double sum in exact fractions, for x = ηλ."""
    a_i, a_j = 1 - Fraction(x_i), 1 - Fraction(x_j)
    total, diagonal = Fraction(0), Fraction(0)
    for degree in range(steps - 1):
        diagonal = diagonal * a_i + a_j**degree
        total += diagonal
    return Fraction(lr) / (2 * steps) * total


@pytest.mark.parametrize(
    ("x_i", "x_j", "published"),
    [
        ("0.0001", "0.0002", 0.2451),
        ("0.5", "0.4", 2.5e-4),
        ("1.1", "1.05", 4.329e-5),
        ("1.5", "1.2", 2.778e-5),
        ("1.9", "1.5", 1.755e-5),
        ("2.1", "1.5", 0.5469),
    ],
)
def test_reference_table(x_i, x_j, published):
    value = float(drift_kernel(100 * float(x_i), 100 * float(x_j), lr=0.01, steps=100))
    assert value == pytest.approx(float(exact_kernel(x_i, x_j, "0.01", 100)), rel=1e-12)
    assert abs(value) == pytest.approx(published, rel=3e-4)


rates = st.integers(-64, 160).map(lambda i: i / 64)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(rates, rates, st.sampled_from([0, 2**-40, 2**-20]), st.booleans(), st.integers(1, 60))
def test_matches_exact_fractions_also_where_eigenvalues_meet(x_i, x_j, gap, close, steps):
    x_j = x_i + gap if close else x_j
    expected = float(exact_kernel(x_i, x_j, 1, steps))
    value = float(drift_kernel(x_i, x_j, lr=1.0, steps=steps))
    assert value == pytest.approx(expected, rel=1e-11, abs=1e-13)


@pytest.mark.parametrize("x", [0.0, 1e-12, -1e-12])
def test_flat_limit_at_a_million_steps(x):
    k, lr = 10**6, 1e-3
    expected = lr * (k - 1) / 4 * (1 - 2 * x * (k - 2) / 3)
    assert float(drift_kernel(x / lr, x / lr, lr=lr, steps=k)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("x_i", "x_j"), [(1e-6, 3e-6), (-5e-6, 0.3), (1.9, 1e-5)])
def test_a_million_steps_against_the_three_term_form(x_i, x_j):
    k, a, b = 10**6, 1 - x_i, 1 - x_j
    total = 1 / (x_i * x_j) + a**k / ((a - 1) * (a - b)) + b**k / ((b - 1) * (b - a))
    assert float(drift_kernel(x_i, x_j, lr=1.0, steps=k)) == pytest.approx(total / (2 * k), 1e-8)


@pytest.mark.parametrize(("x_i", "x_j"), [(4, 1.5), (4, 4), (-2, 0), (0.5, 0.25)])
def test_logarithm_is_finite_where_the_kernel_overflows(x_i, x_j):
    exact = exact_kernel(x_i, x_j, 1, 1001)
    expected = math.log10(abs(exact.numerator)) - math.log10(exact.denominator)
    assert float(log10_abs_kernel(x_i, x_j, lr=1.0, steps=1001)) == pytest.approx(expected, 1e-12)
    if expected > 309:
        assert drift_kernel(x_i, x_j, lr=1.0, steps=1001) == (math.inf if exact > 0 else -math.inf)


def test_broadcasts_in_float64():
    values = torch.tensor([-1.0, 0.0, 2.0])
    kernel = drift_kernel(values[:, None], values, lr=0.25, steps=7)
    expected = [
        [float(exact_kernel(i / 4, j / 4, 0.25, 7)) for j in (-1, 0, 2)] for i in (-1, 0, 2)
    ]
    torch.testing.assert_close(kernel, torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize("steps", [1, 2, 9])
def test_nan_stays_nan(steps):
    assert drift_kernel(math.nan, 1.0, lr=0.1, steps=steps).isnan()


@pytest.mark.parametrize(("lr", "steps"), [(-0.1, 5), (math.nan, 5), (0.1, 0)])
def test_bad_arguments_are_refused(lr, steps):
    with pytest.raises(ValueError, match=r"lr|steps"):
        drift_kernel(1.0, 1.0, lr=lr, steps=steps)


def test_steps_may_be_a_whole_float_such_as_n_over_b():
    assert drift_kernel(0.0, 0.0, lr=0.1, steps=6 / 2) == pytest.approx(0.1 * 2 / 4)
    with pytest.raises(ValueError, match="whole number"):
        drift_kernel(0.0, 0.0, lr=0.1, steps=2.5)
