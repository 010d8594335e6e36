import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics.theory import partial_sum_covariance, partial_sum_factor, stationary_error
from tests.theory.quadratics import Quadratics, all_orders

ETA, CURVATURE, N = 1e-4, 2.0, 200
TABLE = {
    "single-shuffle": ETA**2 * N / 12,
    "random-reshuffle": ETA**3 * CURVATURE * N**2 / 24,
    "flip-flop-single-shuffle": ETA**4 * CURVATURE**2 * N**3 / 45,
    "flip-flop-random-reshuffle": ETA**5 * CURVATURE**3 * N**4 / 45,
    "with-replacement": ETA / (2 * CURVATURE),
}


@pytest.mark.parametrize(("batch_size", "batches"), [(1, 1), (1, 4), (2, 2), (3, 1), (3, 2)])
def test_partial_sums_match_all_720_orders(batch_size, batches):
    problem = Quadratics.random([1.0, 2.0], slope=1.0)
    sums = problem.gradients[all_orders(6)[:, : batches * batch_size]].sum(1) / batch_size
    matrix = partial_sum_covariance(problem.objective(), batch_size=batch_size, batches=batches)
    torch.testing.assert_close(matrix @ torch.eye(2).double(), sums.T.cov(correction=0))


def test_independent_batches_add_up_and_an_epoch_has_an_end():
    assert partial_sum_factor(6, batch_size=2, batches=4, replacement=True) == 2
    with pytest.raises(ValueError, match="holds no 4 batches"):
        partial_sum_factor(6, batch_size=2, batches=4)


@pytest.mark.parametrize("name", TABLE)
def test_the_table_is_the_limit_of_the_exact_error(name):
    options = {"lr": ETA, "curvature": CURVATURE, "n": N, "variance": 3.0}
    leading = stationary_error(name, **options, leading=True)
    assert leading / (3 * TABLE[name]) == pytest.approx(1)
    assert stationary_error(name, **options) / leading == pytest.approx(1, abs=0.006)


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize(("lr", "batch_size"), [(0.1, 1), (1.6, 2)])
def test_the_exact_error_matches_an_enumeration(name, lr, batch_size):
    problem = Quadratics.random([1.0], spread=0.0)
    orders = all_orders(6)
    if name == "with-replacement":
        orders = torch.cartesian_prod(*[torch.arange(6)] * 6)
    if name.startswith("flip-flop"):
        orders = torch.cat([orders, orders.flip(1)], 1)
    kicks = problem.sgd(orders.split(batch_size, 1), lr)
    decay = (1 - lr) ** (orders.shape[1] // batch_size)
    shrinkage = (1 - decay) ** 2 if name.endswith("single-shuffle") else 1 - decay**2
    variance = float(problem.gradients.square().mean())
    found = stationary_error(
        name, lr=lr, curvature=1.0, n=6, variance=variance, batch_size=batch_size
    )
    assert found == pytest.approx(float(kicks.square().mean()) / shrinkage, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("incremental", {}, "known for"),
        ("single-shuffle", {"lr": 2.0}, "diverges"),
        ("single-shuffle", {"curvature": 0.0}, "curvature"),
        ("single-shuffle", {"batch_size": 4}, "divide"),
    ],
)
def test_bad_arguments_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        stationary_error(name, **{"lr": 0.1, "curvature": 1.0, "n": 6, **options})


@pytest.mark.parametrize("name", [name for name in sgd.samplers.SAMPLERS if name != "incremental"])
def test_the_exact_error_keeps_its_digits_at_a_tiny_rate(name):
    exact, leading = (
        sgd.theory.stationary_error(name, lr=1e-11, curvature=1, n=200, leading=leading)
        for leading in (False, True)
    )
    assert exact / leading == pytest.approx(1, abs=0.01)


def test_theory_of_uniform_orders_says_that_it_does_not_apply_to_a_shuffle_buffer():
    scheme = sgd.samplers.scheme_of("shuffle-buffer-4")
    for call in (
        lambda: sgd.theory.stationary_error(scheme, lr=0.1, curvature=1.0, n=8),
        lambda: sgd.theory.EpochedBrownianMotion(scheme),
        lambda: sgd.theory.noise_weights(scheme, 8, 2),
    ):
        with pytest.raises(ValueError, match="does not apply to shuffle-buffer-4"):
            call()
