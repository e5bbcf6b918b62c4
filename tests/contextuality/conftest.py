import pytest

from mapsim.lm.masked_handle import MaskedHandle
from mapsim.lm.settings import DeviceSettings, MaskedModelSettings
from mapsim.store import Store


@pytest.fixture(scope="session")
def masked_model(tmp_path_factory):
    from tests.contextuality import masked

    return masked.save_model(tmp_path_factory.mktemp("masked"))


@pytest.fixture
def make_handle(masked_model, tmp_path):
    """Return a factory of model handles that share one store, as separate jobs would."""

    def make(device="cpu", **settings):
        model = MaskedModelSettings(**{"name": str(masked_model)} | settings)
        return MaskedHandle(model, DeviceSettings(device), Store(tmp_path / "store"))

    return make
