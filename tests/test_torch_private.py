"""With any one of PyTorch's private names gone, results are the same or clearly refused."""

import re
from pathlib import Path

import pytest
import torch

import sgd_dynamics as sgd
from sgd_dynamics import torch_private
from sgd_dynamics.objective.chunking import likelihood
from sgd_dynamics.objective.layers import kernels
from tests.curvature.cases import CASES
from tests.curvature.dense import Dense
from tests.curvature.test_cases import assert_close, build

PACKAGE = Path(torch_private.__file__).parent
SOURCE = Path(torch_private.__file__).read_text("utf-8")
NAMES = sorted(set(re.findall(r'\b_(?:find|operator|attribute)\([^()]*"(\w+)"\)', SOURCE)))
MODELS = ["batch norm in groups", "weight norm", "smooth activations", "checkpointing"]


@pytest.fixture(scope="module")
def solved():
    torch.manual_seed(0)
    return [(case := CASES[name](), Dense(case)) for name in MODELS]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore:The model or loss stops")
def test_without(name, solved, monkeypatch):
    for finder in ("_find", "_operator", "_attribute"):
        find = getattr(torch_private, finder)
        without = lambda owner, key, find=find: None if key == name else find(owner, key)  # noqa: E731
        monkeypatch.setattr(torch_private, finder, without)
    monkeypatch.setattr(kernels, "ONEDNN_MIN_WORK", 0)
    for case, dense in solved:
        objective = build(case)
        vector = torch.randn(objective.dim, dtype=torch.float64)
        assert_close(sgd.Hessian(objective) @ vector, dense.Hessian @ vector, 1e-4)
        assert_close(sgd.Fisher(objective).trace().value, dense.Fisher.trace(), 1e-4)


def test_with_the_graphs_nodes_renamed(monkeypatch):
    for module in (torch_private, likelihood):
        monkeypatch.setattr(module, "node_name", lambda node: f"New{node.name()}")
    monkeypatch.setattr(torch_private, "node_names_hold", torch_private.node_names_hold.__wrapped__)
    case = CASES["examples sorted inside"]()
    assert_close(sgd.Fisher(build(case)).trace().value, Dense(case).Fisher.trace(), 1e-4)
    with pytest.raises(RuntimeError, match="has renamed the nodes"):
        sgd.Fisher(build(CASES["sigmoid and bce"]())).trace()


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\._version\b|\.ops\.\w+\._")
    files = [file for file in PACKAGE.rglob("*.py") if file.name != "torch_private.py"]
    # Whether a module has been imported is a public fact.
    texts = {file.name: file.read_text("utf-8").replace('"torch._dynamo" in', "") for file in files}
    assert len(NAMES) >= 9 and [name for name, text in texts.items() if private.search(text)] == []
