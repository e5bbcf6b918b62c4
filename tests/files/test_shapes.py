from typing import Annotated, Literal

import pytest
from pydantic import AliasChoices, Field, field_validator

from mapsim.errors import MapsimError
from mapsim.files.validation import LowercaseKeyDict, StrictModel, validate_schema


class Turn(StrictModel):
    role: Literal["user", "assistant"]
    content: str = Field(validation_alias=AliasChoices("content", "value"))
    weight: float = Field(1, ge=0)

    @field_validator("content")
    @classmethod
    def _require_non_blank(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("the text is blank")
        return text


class Row(StrictModel, extra="allow"):
    prompt: str | Annotated[list[Turn], Field(min_length=1)]
    span: tuple[int, int] = (0, 0)


def test_keys_are_case_insensitive_and_null_is_absent():
    turn = {" Role": "user", "VALUE": "Hi", "weight": None, "name": None}
    row = validate_schema({"Prompt": [turn], "Id": 7}, Row, "f")
    assert row.prompt == [Turn(role="user", content="Hi", weight=1)]
    assert row.model_extra == {"id": 7}
    assert validate_schema([{"A ": None}], list[LowercaseKeyDict], "f") == [{"a": None}]


def _make_row(**overrides):
    return {
        "Prompt": [{"role": "user", "content": "Hi"}, {"role": "user", "content": "A", **overrides}]
    }


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "f: expected an object, {...}, not []."),
        ({"text": "a"}, "f has no 'prompt'. It has: text."),
        ({"prompt": "a", "PROMPT": "b"}, "f: two keys differ only in case or spaces."),
        ({"prompt": 3}, "f, prompt: expected text or a list, [...], not 3."),
        ({"prompt": []}, "f, prompt is empty."),
        ({"prompt": "a", "span": [1]}, "f, span: [1] has too few items."),
        ({"prompt": "a", "span": [1, 2.5]}, "f, span, item 2: expected a whole number, not 2.5."),
        (_make_row(content=None), "f, Prompt, item 2 has no 'content'. It has: role."),
        (_make_row(content=" "), "f, Prompt, item 2, content: the text is blank."),
        (_make_row(value="B"), "f, Prompt, item 2: 'content' and 'value' mean the same. Keep one."),
        (_make_row(w=1), "f, Prompt, item 2: unknown key 'w'. Use: role, content, value, weight."),
        (_make_row(role="x"), "f, Prompt, item 2, role: expected 'user' or 'assistant', not 'x'."),
        (_make_row(weight=1e999), "f, Prompt, item 2, weight: expected a finite number, not inf."),
    ],
)
def test_validation_error_wording_is_stable(value, message):
    """Whole messages are compared, since Deposon ledgers quote them."""
    with pytest.raises(MapsimError) as error:
        validate_schema(value, Row, "f")
    assert str(error.value) == message
