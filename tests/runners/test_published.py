"""Every published statistic of the grid, through `python run.py stage=battery table=...`."""

import shutil

import pytest

from tests.command import run_command
from tests.leakage.battery.published import FIGURES, SKIP_REASON, TABLE, get_by_dotted_key

pytestmark = pytest.mark.skipif(not TABLE.exists(), reason=SKIP_REASON)


def format_overrides(figure):
    return " ".join(f"{key}={value}".replace(" ", "") for key, value in figure.overrides.items())


# The library's tests check every statistic too, so all but the first job are marked slow.
FIRST_JOB, *OTHER_JOBS = dict.fromkeys(map(format_overrides, FIGURES))


@pytest.mark.parametrize(
    "job", [FIRST_JOB, *(pytest.param(job, marks=pytest.mark.slow) for job in OTHER_JOBS)]
)
def test_command_reproduces_published_statistics(tmp_path, job):
    shutil.copy(TABLE, tmp_path / "données (1).csv")
    process = run_command(
        tmp_path, "stage=battery", "table=données (1).csv", "tracker=none", *job.split(), draw=False
    )
    for figure in [figure for figure in FIGURES if format_overrides(figure) == job]:
        actual = get_by_dotted_key(process.results, figure.key)
        assert actual == pytest.approx(figure.value, abs=figure.tolerance), figure.key
