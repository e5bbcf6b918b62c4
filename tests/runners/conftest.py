import pytest

TABLE_ROWS = [
    f"s{source},t{target},{(source + 3) * target % 7},{source * target % 5}"
    for source in range(4)
    for target in range(6)
]


@pytest.fixture
def table_directory(tmp_path):
    """A working directory that contains t.csv, a cells table with the predictor column x."""
    (tmp_path / "t.csv").write_text("\n".join(["source,target,logprob,x", *TABLE_ROWS]))
    return tmp_path
