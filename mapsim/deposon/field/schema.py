"""The JSON schema of a graph, which accepts networkx node-link data and the paper's format."""

from typing import Annotated, Literal
from unicodedata import normalize

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt, model_validator

from mapsim.deposon.values import NormalizedWord, Text, normalize_word
from mapsim.files.validation import StrictModel


def _parse_node_reference(value: object) -> int | str:
    if isinstance(value, str) and value.strip():
        return normalize("NFC", value.strip())
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return int(value)
    raise ValueError(f"expected a node's label or number, got {value!r:.60}")


NodeReference = Annotated[int | str, BeforeValidator(_parse_node_reference)]


class Link(StrictModel, extra="ignore"):
    parent: NodeReference = Field(validation_alias=AliasChoices("parent", "source", "from"))
    child: NodeReference = Field(validation_alias=AliasChoices("child", "target", "to"))

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: object) -> object:
        if isinstance(value, list) and len(value) == len(cls.model_fields):
            return dict(zip(cls.model_fields, value, strict=True))
        if not isinstance(value, dict):
            raise ValueError(f"expected [{', '.join(cls.model_fields)}], got {value!r:.60}")
        return value


class WeightedLink(Link):
    confidence: float = Field(strict=True, ge=0, le=1)


class _NodeEntry(StrictModel, extra="ignore"):
    id: NodeReference | None = None
    label: NodeReference | Literal[""] = ""
    name: NodeReference | Literal[""] = ""

    @model_validator(mode="before")
    @classmethod
    def _from_id(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"id": _parse_node_reference(value)}


class GraphFile(StrictModel, extra="allow"):
    edges: list[Link] = Field(
        min_length=1, max_length=100_000, validation_alias=AliasChoices("edges", "links")
    )
    nodes: list[_NodeEntry] = Field([])
    labels: list[NodeReference] = Field([])
    n: NonNegativeInt | None = None
    named: list[Link] | Annotated[Literal["all"], BeforeValidator(normalize_word)] | None = Field(
        None, validation_alias=AliasChoices("named", "named_edges")
    )
    source: NodeReference | None = None
    target: NodeReference | None = None
    prior: list[WeightedLink] | None = None
    id: Text = Field("", validation_alias=AliasChoices("id", "graph_id"))
    family: NormalizedWord = ""
    seed: NonNegativeInt = 0
    index: NonNegativeInt | None = None
    directed: bool = True
