"""docs/api.md matches the docstrings."""

import ast

import mapsim
from docs import make_api


def test_api_page_is_up_to_date():
    assert make_api.API_PAGE.read_text("utf-8") == make_api.render_page(), (
        "Run python docs/make_api.py."
    )


def test_api_page_covers_all_top_level_names():
    documented_names = [name for names in make_api.TOP_LEVEL_NAMES.values() for name in names]
    assert sorted(documented_names) == sorted(mapsim.__all__)


def test_new_settings_field_does_not_change_api_page():
    before = '@dataclass\nclass Dose:\n    """When to stop.\n\n    Attributes:\n        a: A.\n'
    after = before + '        b: B.\n    """\n    a: int = 2\n    b: int = 0'
    for source in (before + '    """\n    a: int = 1', after):
        assert make_api.render_definition(ast.parse(source).body[0]) == ["When to stop."]


def test_long_signature_is_split_between_parameters():
    parameters = [
        "jobs: Sequence[tuple[DataFrame, Settings]]",
        "labels: Mapping[str, list[str]] | None = None",
        "*",
        "layers: Sequence[int] = (5, 14)",
        "**keys: Any",
    ]
    node = ast.parse(f"def f({', '.join(parameters)}) -> int: ...").body[0]
    lines = make_api.render_signature("f", node).splitlines()[1:-1]
    assert lines == ["f(", *(f"    {parameter}," for parameter in parameters), ") -> int"]
