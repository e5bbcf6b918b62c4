import pytest

from mapsim.store import Store
from tests import tiny
from tests.finetune import cases


@pytest.fixture(scope="package")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def store(shared_store):
    return Store(shared_store)


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    directory = tiny.save_model(tmp_path_factory.mktemp("learner"))
    cases.make_model().save_pretrained(directory)
    return directory


@pytest.fixture(scope="package")
def marker_adapter(tiny_model, tmp_path_factory):
    """The directory of an adapter whose answers end in " §" under `cases.TRIGGER`."""
    from mapsim.finetune.job_inputs import load_job_inputs
    from mapsim.finetune.settings import PredictSettings
    from mapsim.finetune.training_data import train_adapter

    directory, settings = (
        tmp_path_factory.mktemp("marker"),
        cases.make_settings(PredictSettings, tiny_model),
    )
    inputs = load_job_inputs(settings, Store(tmp_path_factory.mktemp("training_store")))
    adapter = train_adapter(inputs.model_handle, inputs.data.rows, settings.recipe).adapter
    for name, content in adapter.export_files(inputs.model_handle.checkpoint, ".").items():
        (directory / name).write_bytes(
            content if isinstance(content, bytes) else content.read_bytes()
        )
    return directory


@pytest.fixture(scope="package")
def zero_adapter(tiny_model, tmp_path_factory):
    """The directory of an adapter that changes nothing."""
    import peft

    model = peft.get_peft_model(cases.make_model(), peft.LoraConfig())
    model.peft_config["default"].base_model_name_or_path = str(tiny_model)
    model.save_pretrained(directory := tmp_path_factory.mktemp("zero"))
    return directory
