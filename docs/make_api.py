"""Generate docs/api.md from signatures and docstrings: python docs/make_api.py

The page covers the top-level API, and every other name that a page of the manual imports or gives
with its full path. The source is parsed and never imported, so annotations appear as written.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from importlib.util import resolve_name
from itertools import groupby, pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]
API_PAGE = ROOT / "docs" / "api.md"
LINE_WIDTH = 100
TOP_LEVEL_NAMES = {
    "Running a stage": ["predict", "audit", "contain", "repair", "battery", "run", "unload"],
    "During training": ["AuditCallback"],
    "The result": ["Result"],
    "Errors": ["MapsimError"],
}
INTRODUCTION = """\
# API reference

<!-- Made by `python docs/make_api.py`. Edit the docstrings, and run it again. -->

This page gives the signature and the docstring of everything that the manual imports. Most programs
need only the names at the top of the package, which come first. [From Python](python.md) has
examples."""
LOWER_LEVEL_INTRODUCTION = """\
## Lower-level names

The stages are built from these steps. They write no output directory and send nothing to W&B.
The fields of a settings class are the command's keys, which `stage=NAME --help` explains."""

Definition = ast.FunctionDef | ast.ClassDef


def render_page() -> str:
    blocks = [INTRODUCTION]
    for title, names in TOP_LEVEL_NAMES.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += [f"### `mapsim.{name}`", *render_definition(find_definition("mapsim", name))]
    blocks.append(LOWER_LEVEL_INTRODUCTION)
    for (module, name), mentions in groupby(
        sorted(set(find_mentioned_names())), key=lambda row: row[:2]
    ):
        pages = ", ".join(f"[{file}]({file})" for *_, file in mentions)
        blocks += [f"### `{name}`", f"`from {module} import {name}`, as used in {pages}."]
        blocks += render_definition(find_definition(module, name))
    return "\n\n".join(blocks) + "\n"


def find_mentioned_names() -> Iterator[tuple[str, str, str]]:
    """Yield (module, name, page) for each lower-level function or class that the manual uses."""
    for path in set(API_PAGE.parent.glob("*.md")) - {API_PAGE}:
        text = path.read_text("utf-8")
        for module, names in re.findall(r"(?m)^from (mapsim\.\S+) import ([\w, ]+)", text):
            yield from ((module, name.strip(), path.name) for name in names.split(","))
        for module, name in re.findall(r"`(mapsim(?:\.\w+)+)\.(\w+)[`(]", text):
            if (
                get_source_path(module).is_file()
                and not get_source_path(f"{module}.{name}").is_file()
            ):
                yield module, name, path.name


def get_source_path(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def find_definition(module: str, name: str) -> Definition:
    """Return the definition of `module.name`, following imports to the module that defines it."""
    path = get_source_path(module)
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, Definition) and node.name == name and node.col_offset == 0:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return find_definition(
                resolve_name("." * node.level + (node.module or ""), package), name
            )
    raise LookupError(f"The manual names {module}.{name}, which is not a function or class.")


def render_definition(node: Definition) -> list[str]:
    """Return Markdown blocks. A dataclass gets only its first paragraph, without its fields."""
    text = ast.get_docstring(node) or ""
    if isinstance(node, ast.FunctionDef):
        return [render_signature(node.name, node), *render_docstring(text)]
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return [render_signature(node.name, member), *render_docstring(text)]
    if node.name == "Result":
        return [
            *render_docstring(text),
            render_members(node, ["tables", "to_dict", "folder", "files"]),
        ]
    return render_docstring(text.partition("\n\n")[0] if node.decorator_list else text)


def render_signature(name: str, node: ast.FunctionDef) -> str:
    """Return the signature on one line if it fits, and otherwise with one line per parameter."""
    parameter_text = re.sub(r"^self(, )?", "", ast.unparse(node.args))
    # A comma inside brackets belongs to an annotation or a default.
    parameters = re.split(r", (?![^\[(]*[\])])(?=\*|\w+(?:[:=,]|$))", parameter_text)
    parameters = [re.sub(r"(: [^=]+)=", r"\1 = ", parameter) for parameter in parameters]
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name == name else ""
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) > LINE_WIDTH:
        line = "\n".join(
            [f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"]
        )
    return f"```text\n{line}\n```"


def render_docstring(docstring: str) -> list[str]:
    """Convert a docstring: a section such as `Args:` to a list, and indented text to code."""
    blocks = []
    for paragraph in filter(None, docstring.split("\n\n")):
        title, _, section_text = paragraph.partition("\n")
        body = textwrap.dedent(section_text)
        if title in ("Args:", "Attributes:", "Raises:"):
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
            items = [re.sub(r"^([\w, ]+):", r"- `\1`:", entry) for entry in entries]
            blocks += [f"**{title.replace('Args', 'Arguments')}**", "\n".join(items)]
        elif title == "Returns:":
            blocks.append(f"**Returns:** {body}")
        elif title.startswith(" "):
            blocks.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            blocks.append(paragraph)
    return blocks


def render_members(node: ast.ClassDef, names: list[str]) -> str:
    """Return a Markdown list of the class's fields and methods in `names`, with docstrings."""
    items = {}
    for member, next_statement in pairwise([*node.body, None]):
        match member, next_statement:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                items[name] = f"- `{name}`: {text}"
            case ast.FunctionDef(name) as method, _:
                call = name if method.decorator_list else f"{name}()"
                items[name] = f"- `{call}`: {ast.get_docstring(method)}"
    return "\n".join(" ".join(items[name].split()) for name in names)


if __name__ == "__main__":
    API_PAGE.write_text(render_page(), "utf-8")
