import pytest

from tests.finetune.trainer_config import configs


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs.write_data()
