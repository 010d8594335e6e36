import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from sgd_dynamics.experiments.models import LOSSES, build_model
from sgd_dynamics.objective import untouched


def size(model):
    return len(parameters_to_vector(model.parameters()))


@pytest.mark.parametrize(
    ("shape", "widths"), [((1, 8, 8), [64, 64, 64, 10]), ((3, 32, 32), [3072, 200, 200, 10])]
)
def test_the_default_mlp_has_the_widths_of_the_reference_cases(shape, widths):
    model = build_model("mlp", shape, 10)
    assert [layer.in_features for layer in model[1::2]] + [model[-1].out_features] == widths
    assert all(isinstance(layer, nn.Tanh) for layer in model[2::2])


def test_resnet20_has_its_published_size():
    assert size(build_model("resnet20", (3, 32, 32), 10)) == 269_722


@pytest.mark.parametrize("name", ["shallow", "mlp", "cnn", "resnet20", "shufflenet_v2_x0_5"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 5)])
def test_models_score_each_class(name, shape):
    assert build_model(name, shape, 7)(torch.randn(2, *shape)).shape == (2, 7)


def test_weights_depend_on_the_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (build_model("shallow", (4,), 2, seed=s)[1].weight for s in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_squared_error_is_half_the_distance_to_the_one_hot_label():
    output = torch.tensor([[1.0, 2.0, 0.0], [0.0, 0.0, 3.0]])
    assert LOSSES["mse"](output, torch.tensor([0, 2])) == pytest.approx((4 / 2 + 4 / 2) / 2)


@pytest.fixture
def users_file(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(
        "from torch import nn\n"
        "def fitted(input_shape, num_classes): return nn.Linear(input_shape[0], num_classes)\n"
        "def fixed(): return nn.Linear(1, 1)\n"
        "def demanding(depth): pass\n"
        "def forgetful(): pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("my_nets", None)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("my_nets:fitted", 15), ("my_nets.py:fitted", 15), ("my_nets:fixed", 2)],
)
def test_a_users_function_gets_the_arguments_it_names(users_file, name, parameters):
    assert size(build_model(name, (4,), 3)) == parameters


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet", {}, "Choose from: shallow, mlp, cnn, resnet20, module:function, .*resnet18"),
        ("cnn", {}, "needs images"),
        ("nowhere:f", {}, "No module named 'nowhere'"),
        ("my_nets:typo", {}, "typo"),
        ("my_nets:demanding", {}, "depth"),
        ("my_nets:forgetful", {}, "must return a torch.nn.Module"),
        ("my_nets:fixed", {"activation": "tanh"}, "cannot change"),
    ],
)
def test_faults_are_named(users_file, name, options, message):
    with pytest.raises(ValueError, match=message):
        build_model(name, (4,), 3, **options)


def test_the_seed_sets_the_weights_also_beside_another_thread():
    expected, done = build_model("mlp", (4,), 3, seed=5).state_dict(), threading.Event()
    (thread := threading.Thread(target=lambda: done.wait())).start()
    try:
        with untouched():
            found = build_model("mlp", (4,), 3, seed=5).state_dict()
    finally:
        done.set(), thread.join()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
