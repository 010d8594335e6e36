"""Every case of the table, for all four matrices, against dense float64 references."""

import copy

import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics.objective import untouched
from sgd_dynamics.objective.layers import kernels
from tests.curvature.cases import CASES
from tests.curvature.dense import Dense

MATRICES = ["Hessian", "Fisher", "EmpiricalFisher", "GradientCovariance"]


def assert_close(actual, expected, tolerance):
    error = (torch.as_tensor(actual).cpu().double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max()


@pytest.fixture(scope="module", params=CASES)
def solved(request, device):
    torch.manual_seed(0)
    case = CASES[request.param]()
    dense = Dense(case)
    case.model.to(device)
    return case, dense


def build(case, **options):
    return sgd.Objective(case.model, case.loss_fn, case.data, **case.options, **options)


@pytest.mark.parametrize("chunked", [False, True], ids=["float32", "float64, tiny chunks"])
def test_products_and_per_example_terms(solved, chunked, monkeypatch):
    case, dense = solved
    monkeypatch.setattr(kernels, "ONEDNN_MIN_WORK", 0)
    before = copy.deepcopy(case.model.state_dict())
    objective = build(case, memory=4000).double() if chunked else build(case)
    tolerance = 1e-9 if chunked else 1e-4
    block = torch.randn(objective.dim, 2, dtype=torch.float64)
    weights = torch.randn(objective.n, dtype=torch.float64)

    assert_close(objective.loss(), dense.loss, tolerance)
    assert_close(objective.gradient(), dense.gradient, tolerance)
    for name in MATRICES:
        assert_close(getattr(sgd, name)(objective) @ block, getattr(dense, name) @ block, tolerance)
    assert_close(objective.slopes(block), dense.gradients @ block, tolerance)
    assert_close(
        objective.curvatures(*block.T), curvatures := dense.curvatures(*block.T), tolerance
    )
    weighted = block[:, 0] @ objective.hessian_product(block[:, 1], weights).cpu().double()
    assert abs(weighted - (weights * curvatures).mean()) <= tolerance * curvatures.abs().max()
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", MATRICES)
def test_top_eigenvalues_and_trace(solved, name):
    case, dense = solved
    matrix, reference = getattr(sgd, name)(build(case)), getattr(dense, name)
    pairs, expected = matrix.top(3), torch.linalg.eigvalsh(reference).flip(0)[:3]
    assert pairs.converged
    values, vectors = pairs.values.cpu().double(), pairs.vectors.cpu().double()
    torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-5 * expected[0])

    residuals = (reference @ vectors - vectors * values).norm(dim=0)
    assert (residuals - pairs.residuals.cpu()).abs().max() <= 1e-4 * reference.norm()
    assert_close(vectors.T @ vectors, torch.eye(3), 1e-4)

    trace = matrix.trace(0.1 if name == "Hessian" else None)
    assert abs(trace.value - reference.trace()) <= 4 * trace.stderr + 1e-4 * reference.norm()
    if case.layer_rules and name != "Hessian":
        assert trace.stderr == 0


def test_layer_rules_apply_exactly_where_they_are_right(solved):
    case, dense = solved
    objective = build(case)
    with untouched(objective.device):
        assert (objective._stored is not None) == case.layer_rules
    assert_close(objective.gradient_norms().sum(1), dense.gradients.square().sum(1), 1e-4)
