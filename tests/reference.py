"""Published reference data, which is stored outside the repository."""

import pytest

from tests.command import ROOT

REFERENCE_DIRECTORY = ROOT.parent / "shared" / "reference"


def get_reference_path(name):
    """Return the path of a reference file, or skip the test if it is missing."""
    if not (REFERENCE_DIRECTORY / name).exists():
        pytest.skip(f"needs the reference data {name}")
    return REFERENCE_DIRECTORY / name
