import pytest

from tests.deposon.asking.server import run_server


@pytest.fixture
def server():
    with run_server() as scripted_server:
        yield scripted_server
