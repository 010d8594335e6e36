import pytest
import torch

from sgd_dynamics.linalg.arnoldi import BASIS, rightmost


@pytest.mark.parametrize("dim", [1, 5, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_planted_eigenvalue_is_found_beside_larger_negative_and_complex_ones(dim, dtype):
    matrix = torch.linspace(1, -3, dim, dtype=dtype).diag()
    if dim > 2:
        matrix[-1, -2], matrix[-2, -1] = 4, -4
    change = torch.eye(dim, dtype=dtype) + 0.3 * torch.randn(dim, dim, dtype=dtype) / dim**0.5
    matrix = change @ matrix @ change.inverse()
    pair = rightmost(lambda block: matrix @ block, torch.randn(dim, dtype=dtype), tol=1e-4)
    assert pair.converged and float(pair.values) == pytest.approx(1, abs=1e-3)
    assert (matrix @ pair.vectors - pair.vectors).norm() < 1e-3
    assert (pair.products > BASIS) == (dim == 200)


def test_a_solve_that_is_cut_short_or_meets_nan_says_so():
    matrix, start = torch.linspace(0, 1, 500).diag(), torch.randn(500)
    assert not rightmost(lambda block: matrix @ block, start, 1e-6, max_products=30).converged
    assert not rightmost(lambda block: block * torch.nan, start).converged
