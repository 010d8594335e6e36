import gc

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("quick")
# Test processes run side by side, and the models are too small to gain from threads.
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that the frameworks have imported.


@pytest.fixture(scope="module", params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
