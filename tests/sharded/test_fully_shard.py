"""Two gloo processes under fully_shard, against dense float64 values of the whole model."""

import os
from functools import cached_property

import pytest
import torch
from torch.func import functional_call, grad, jacrev

import sgd_dynamics as sgd
from tests.ranks import on_two_ranks
from tests.sharded.runs import CASES, Network, rank_main
from tests.tracker.training import dataset

pytestmark = pytest.mark.skipif(
    not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    on_two_ranks(rank_main, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(2)]


def near(truth, rel):
    return pytest.approx(float(truth), rel=rel)


class Dense:
    """The mean loss of an example at the last measured weights of a case."""

    def __init__(self, name, ranks):
        self.case, self.result = CASES[name], ranks[0][name]
        self.record, self.theta = (
            self.result["records"][-1],
            self.result["weights" if self.case.steps > 1 else "before"].double(),
        )
        self.model, (x, self.y) = Network(self.case.middle), dataset(self.case.n).tensors
        self.x = x.double()

    def logits(self, theta, x):
        named = dict(self.model.named_parameters())
        parts = theta.split([p.numel() for p in named.values()])
        weights = {k: part.view(p.shape) for (k, p), part in zip(named.items(), parts, strict=True)}
        return functional_call(self.model, weights, x)

    def loss(self, theta):
        return torch.nn.functional.cross_entropy(self.logits(theta, self.x), self.y)

    @cached_property
    def hessian(self):
        return jacrev(grad(self.loss))(self.theta)

    @cached_property
    def eigenvalues(self):
        return torch.linalg.eigvalsh(self.hessian).flip(0).tolist()

    @cached_property
    def traces(self):
        jacobians = torch.vmap(jacrev(self.logits), (None, 0))(self.theta, self.x)
        p = self.logits(self.theta, self.x).softmax(1)
        curvatures = p.diag_embed() - p[:, :, None] * p[:, None]
        gradients = torch.einsum("nc,ncd->nd", p - torch.eye(3)[self.y], jacobians)
        return {
            "fisher/trace": torch.einsum("ncd,nce,ned->n", jacobians, curvatures, jacobians).mean(),
            "empirical_fisher/trace": gradients.square().sum(1).mean(),
            "covariance/trace": gradients.var(0, correction=0).sum(),
        }

    def assert_covers(self, key, truth, widest):
        value, stderr = self.record[key], self.record[f"{key}_stderr"]
        assert abs(value - truth) <= 3 * stderr <= 3 * widest * truth, key


@pytest.mark.parametrize("name", CASES)
def test_training_is_bit_for_bit_and_the_ranks_agree(name, ranks, folder):
    for rank in ranks:
        tracked, untracked = rank[name], rank[name]["untracked"]
        assert tracked["losses"] == untracked["losses"]
        assert torch.equal(tracked["weights"], untracked["weights"])
        assert all(map(torch.equal, tracked["rest"], untracked["rest"]))
    records = ranks[0][name]["records"]
    assert repr(records) == repr(ranks[1][name]["records"])
    assert not [key for record in records for key in record if key.startswith("error")]
    assert all(record["hessian/by_differences"] for record in records)
    verdict = " ".join(str(sgd.load_run(folder / name).summary()).split())
    assert "differences of gradients" in verdict and "failed" not in verdict


@pytest.mark.parametrize("name", ["adam", "kinks"])
def test_values_on_all_the_data(name, ranks):
    dense = Dense(name, ranks)
    record = dense.record
    assert record["hessian/converged"] and record["stability/converged"]
    found = [record[f"hessian/lambda_{i}"] for i in range(1, 6)]
    assert found == pytest.approx(dense.eigenvalues[:5], rel=2e-3)
    assert record["probe/loss"] == near(dense.loss(dense.theta), rel=1e-5)
    norm = grad(dense.loss)(dense.theta).norm()
    assert record["probe/gradient_norm"] == near(norm, rel=1e-5)
    for key, truth in dense.traces.items():
        dense.assert_covers(key, truth, widest=0.35)


def test_adams_sharpness_and_the_step_probe(ranks):
    dense = Dense("adam", ranks)
    root = (dense.result["squares"].double() / (1 - 0.999**2)).sqrt() + 1e-8
    scale = ((1 - 0.9**2) * root).rsqrt()
    truth = torch.linalg.eigvalsh(scale[:, None] * dense.hessian * scale)[-1]
    assert dense.record["stability/sharpness"] == near(truth, rel=2e-3)
    before = dense.result["before"].double()
    start, lengths = dense.loss(before), torch.arange(1, 3000) / 50
    losses = torch.vmap(lambda t: dense.loss(before + t * (dense.theta - before)))(lengths)
    critical = lengths[losses > start][0]
    assert dense.record["update/ratio"] == near(1 / critical, rel=0.03)
    assert dense.record["update/batch_ratio"] > 0


def test_a_sample_stands_for_the_whole_training_set(ranks):
    dense = Dense("sampled", ranks)
    assert dense.record["probe/examples"] < dense.case.n
    dense.assert_covers("hessian/lambda_1", dense.eigenvalues[0], widest=0.1)
    dense.assert_covers("hessian/trace", dense.hessian.trace(), widest=0.35)
    dense.assert_covers("probe/loss", dense.loss(dense.theta), widest=0.05)
    for key, truth in dense.traces.items():
        dense.assert_covers(key, truth, widest=0.2)


def test_sums_that_are_accumulated_on_copies_of_the_shards(ranks, folder):
    dense = Dense("sums", ranks)
    assert dense.record["hessian/lambda_1"] == near(16 * dense.eigenvalues[0], rel=2e-3)
    assert sgd.load_run(folder / "sums").setting.batch_size == 32


def test_every_step_is_watched(ranks, folder):
    for name in ("adam", "noisy"):
        (row,), result = sgd.load_run(folder / name).watched, ranks[0][name]
        norms, losses = torch.tensor(result["norms"]), [rank[name]["losses"] for rank in ranks]
        assert row["steps/gradient_norm"] == near(norms.mean(), rel=1e-4)
        assert row["steps/loss"] == near(torch.tensor(losses).mean(), rel=1e-4)
        clips = ((CASES[name].clip or norms) / norms).clamp(max=1)
        assert row["steps/clip_factor"] == near(clips.mean(), rel=1e-4)


def test_the_probe_between_measurements(ranks, folder):
    dense, (row,) = Dense("probed", ranks), sgd.load_run(folder / "probed").watched
    step = dense.result["weights"].double() - dense.theta
    start, middle, end = (dense.loss(dense.theta + t * step) for t in range(3))
    slope, curvature = (4 * middle - 3 * start - end) / 2, start - 2 * middle + end
    assert row["update/ratio"] == near(curvature / (-2 * slope), rel=1e-3)


def test_dropout_gives_every_value_an_error(ranks):
    record = ranks[0]["noisy"]["records"][-1]
    assert record["hessian/converged"]
    assert all(record[f"{key}_stderr"] > 0 for key in ("probe/loss", "hessian/lambda_1"))


def test_a_stopped_gradient_is_not_passed_off_as_a_hessian(ranks, folder):
    assert not ranks[0]["detached"]["records"][-1]["hessian/converged"]
    assert "stops or alters gradients" in sgd.load_run(folder / "detached").doubts[0]


def test_one_ranks_state_holds_no_shard(ranks):
    assert not [key for key in ranks[0]["adam"]["state"]["callbacks"] if "start/" in key]


def test_what_cannot_be_measured_is_refused(ranks):
    assert all(cause in message for cause, message in ranks[0]["refusals"].items())
