import gc
import sys

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("quick")
# Test processes run side by side, and the models are too small to gain from threads.
torch.set_num_threads(1)

SIMULATED = "tests.gpu.simulated" in sys.modules
GPUS = ["simulated"] if SIMULATED else ["cuda"] * torch.cuda.is_available()


def pytest_collection_finish():
    gc.set_threshold(20_000)
    gc.freeze()  # Else each full collection walks all that the frameworks have imported.


@pytest.fixture(scope="module", params=["cpu", *GPUS])
def device(request):
    return request.param


@pytest.fixture
def gpu():
    return GPUS[0] if GPUS else pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
