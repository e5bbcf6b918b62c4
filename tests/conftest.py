import gc
import os

import pytest
from hypothesis import settings

# A timeout of over 24 days, as may be set for a mirror of the Hub, overflows the HTTP client.
MAX_HUB_TIMEOUT_SECONDS = 86_400
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that use a GPU")


def pytest_configure(config):
    """Collect garbage less often: imports and configs allocate many objects but few cycles."""
    gc.set_threshold(50_000, 10, 10)
    config.addinivalue_line("markers", "gpu: skipped without a GPU, and selected by `make gpu`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def pytest_collection_finish():
    """Exclude imported objects from the full collections that libraries trigger."""
    gc.freeze()


def pytest_unconfigure():
    """Unfreeze, since Triton reports frozen objects as leaks."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def isolate_wandb(tmp_path_factory):
    """Run W&B offline, isolated from the developer's credentials and directories."""
    wandb_directory = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ["WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"]:
            patch.setenv(name, str(wandb_directory))
        patch.setenv("NETRC", str(wandb_directory / "netrc"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a tiny chat model with random weights."""
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
