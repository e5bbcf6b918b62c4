import shutil
from functools import reduce

import pytest

from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.settings import StudySettings
from mapsim.store import Store
from tests import tiny


def build_study(model, store, **overrides):
    settings = StudySettings()
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    base = {"model.name": str(model), "engine.device": "cpu"} | tiny.STUDY_OVERRIDES
    for key, value in (base | overrides).items():
        *groups, name = key.split(".")
        setattr(reduce(getattr, groups, settings), name, value)
    return Study(settings, Store(store))


@pytest.fixture
def make_study(tiny_model, tmp_path):
    """Return a factory of studies on the test's store. `panel__bank=` sets panel.bank."""
    return lambda store="store", **overrides: build_study(tiny_model, tmp_path / store, **overrides)


@pytest.fixture(scope="session")
def trained_store(tiny_model, tmp_path_factory):
    study = build_study(tiny_model, tmp_path_factory.mktemp("trained"))
    train_implants(study)
    study.store.close()
    return study.store.folder


@pytest.fixture
def with_implants(trained_store, tmp_path):
    """The test's store starts with the high-dose implants of the unchanged study."""
    shutil.copytree(trained_store, tmp_path / "store")
