import gc
import os

import pytest
import torch

from twinfuse.torch import _race


def pytest_configure(config):
    config.addinivalue_line("markers", "timed_choice: lets a region that is slower than PyTorch stay unfused")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that PyTorch has imported.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports what outlives it as leaks.


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        if os.environ.get("TWINFUSE_REQUIRE_GPU") == "1":
            pytest.fail("TWINFUSE_REQUIRE_GPU is set, but PyTorch finds no GPU.")
        pytest.skip("PyTorch finds no GPU.")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def _repeatable_and_exact():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _no_race(request, monkeypatch):
    """On the tests' tiny tensors either side may win, and then the test would not be of twinfuse."""
    if "timed_choice" not in request.keywords:
        monkeypatch.setattr(_race, "is_due", lambda session, device: False)
