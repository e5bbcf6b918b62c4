"""Read JSON, GraphML and edge lists as networkx node-link data."""

import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from mapsim.errors import MapsimError, require
from mapsim.files.json import parse_json
from mapsim.files.text import read_text

EDGE_LIST_HEADERS = (("source", "target"), ("parent", "child"), ("from", "to"), ("src", "dst"))
_EDGE_ATTRIBUTES = re.compile(r"\s+\{.*\}\s*$")  # networkx writes a dict after each edge.


def read_graph_data(path: Path, max_bytes: int) -> Any:
    text = read_text(path, max_bytes)
    if path.suffix.lower() == ".json" or re.match(r"\s*(\{|\[\s*\{)", text):
        return parse_json(text, path)
    if path.suffix.lower() in (".graphml", ".xml"):
        return _parse_graphml(text, path)
    return {"edges": _parse_edge_list(text, path, max_bytes)}


def _parse_graphml(text: str, path: Path) -> dict[str, Any]:
    import networkx as nx

    try:
        graph = nx.parse_graphml(text.strip())
    except (ParseError, nx.NetworkXError, KeyError, ValueError, RecursionError) as error:
        raise MapsimError(f"{path} cannot be read as GraphML: {error}.") from None
    for key in ("node_default", "edge_default"):
        graph.graph.pop(key, None)
    return nx.node_link_data(graph, edges="edges")


def _parse_edge_list(text: str, path: Path, max_bytes: int) -> list[list[str]]:
    """Parse two node names per line, or two named columns. Trailing numbers are ignored."""
    from mapsim.files.delimited import SEPARATORS, read_delimited, read_rows
    from mapsim.files.numbers import is_text

    lines = {
        n: _EDGE_ATTRIBUTES.sub("", line)
        for n, line in enumerate(text.split("\n"), 1)
        if line.strip()
    }
    lines = {
        line_number: line for line_number, line in lines.items() if not line.startswith(("#", "%"))
    }
    rows = {line_number: line.split() for line_number, line in lines.items()}
    if is_delimited := any(set(line) & set(SEPARATORS) for line in lines.values()):
        rows = {n: row for n, row in read_rows(path, max_bytes)[0].items() if n in lines}
    require(rows, f"{path} has no edges.")
    for line_number, row in list(rows.items())[:5]:
        for header in EDGE_LIST_HEADERS:
            if is_delimited and set(header) <= set(map(str.lower, row)):
                table = read_delimited(path, header, max_bytes, distinct=False)[list(header)]
                rows = dict(zip(table.index, table.to_numpy().tolist(), strict=True))
                return _extract_edges(path, rows)
            if tuple(map(str.lower, row[:2])) == header:
                return _extract_edges(
                    path, {n: row[:2] for n, row in rows.items() if n > line_number}
                )
    for line_number, row in rows.items():
        require(
            not is_text(_EDGE_ATTRIBUTES.sub("", f" {cell}").strip() for cell in row[2:]),
            f"{path}, line {line_number} has over two names. Separate parent and child with a "
            "comma or a tab, or name their columns in a header: source,target.",
        )
    first_edge, *other_edges = edges = _extract_edges(path, rows)
    require(
        not other_edges or set(first_edge) & {name for edge in other_edges for name in edge},
        f"{path}, line {min(rows)}: no other edge has {first_edge[0]!r} or {first_edge[1]!r}, so "
        "this may be a header. Start the file with the header source,target.",
    )
    return edges


def _extract_edges(path: Path, rows: dict[int, list[str]]) -> list[list[str]]:
    for line_number, row in rows.items():
        require(
            len(row) > 1 and all(row[:2]), f"{path}, line {line_number} needs a parent and a child."
        )
    return [row[:2] for row in rows.values()]
