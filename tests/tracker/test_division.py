"""A loop may divide its gradients after backward, and may clip them as well."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_

from tests.tracker.dense import EIGENVALUE, top_eigenvalue
from tests.tracker.loops import X, Y, marked, plain, run
from tests.tracker.training import network


def trained(times, divisor, limit=lambda index: 1e9, norm=2, steps=48):
    """The tracker, and λ₁ of the plain loss at the end."""
    model = network()

    def body(model, x, y, index):
        (times * plain(model, x, y)).backward()
        count = divisor(y) if callable(divisor) else divisor
        for weight in model.parameters():
            weight.grad.data /= count
        clip_grad_norm_(model.parameters(), limit(index), norm)

    tracker = run(body, steps, model, callbacks=EIGENVALUE, every=16)
    return tracker, top_eigenvalue(model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), [(X, Y)])


@pytest.mark.parametrize(("times", "divisor"), [(2**14, 2**14), (9001, 9001), (1, 1 / 0.3)])
def test_a_fixed_divisor_is_followed_from_the_start(times, divisor):
    tracker, value = trained(times, divisor)
    expected = value * times / divisor
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(expected, rel=2e-3)
    assert not any(marked(tracker)) and "clip" not in str(tracker.summary())


def test_one_that_clipping_hides_at_first_is_followed_once_steps_go_unclipped():
    with pytest.warns(RuntimeWarning, match="passed for clipping"):
        tracker, value = trained(4, 4, lambda index: 1e-2 if index < 20 else 1e9)
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(value, rel=2e-3)
    assert marked(tracker) == [True, True, False, False]
    assert not any("4 times" in note for note in tracker.run.notes)


@pytest.mark.parametrize("times", [1, 4])
def test_a_sum_that_is_always_clipped_opens_the_verdict(times):
    tracker, _ = trained(times, times, lambda index: 1e-2)
    assert str(tracker.summary()).startswith("The values are for the sum") == (times > 1)


@pytest.mark.parametrize("first", [20, 20.5, 60])
def test_a_divisor_that_varies_marks_every_record(first):
    counts = iter([first, *torch.randint(30, 50, (48,)).tolist()])
    with pytest.warns(RuntimeWarning, match="varies"):
        tracker, _ = trained(40, lambda y: next(counts))
    assert all(marked(tracker))


@pytest.mark.parametrize("norm", [1, 2, "inf"])
@pytest.mark.parametrize("limit", [lambda i: 0.012, lambda i: 0.5, lambda i: 0.3 / (1 + i / 30)])
def test_no_kind_of_clipping_is_taken_for_a_division(limit, norm):
    tracker, value = trained(1, 1, limit, norm, steps=160)
    assert tracker.records[-1]["hessian/lambda_1"] == pytest.approx(value, rel=2e-3)
    assert not any(marked(tracker))
