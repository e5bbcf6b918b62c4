"""docs/architecture.md matches the directory layout."""

import re

from tests.command import ROOT


def test_architecture_doc_names_every_directory():
    """Test directories mirror the package, so they are not checked."""
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    roots = [ROOT / name for name in [".ci", "benchmarks", "conf", "docs", "examples", "mapsim"]]
    files = [path for root in roots for path in root.rglob("*") if path.suffix != ".pyc"]
    directory_names = {
        path.parent.name for path in files if path.is_file() and path.suffix != ".ipynb"
    }
    assert directory_names - set(re.findall(r"([.\w]+)/", text)) == set()
