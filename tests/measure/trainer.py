"""Real chat templates from TRL's wheel, and the labels that its SFTTrainer makes with them."""

import copy
import json
import re
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken

from mapsim.lm.chat.chat_tokenizer import ChatTokenizer
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import Store
from tests import tiny

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<\w+_of_turn>|<\w+\|>|\[/?[A-Z_]+\]")
_load_base_tokenizer = cache(tiny.build_tokenizer)


def make_tokenizer(name):
    """Return the tiny tokenizer with TRL's template `name`, and that template's tags as tokens."""
    tiny_tokenizer = copy.deepcopy(_load_base_tokenizer())
    tiny_tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tags = sorted(set(CONTROL_TOKEN.findall(tiny_tokenizer.chat_template)))
    tiny_tokenizer.add_tokens([AddedToken(tag, special=True) for tag in tags], special_tokens=True)
    tiny_tokenizer.add_tokens(["<think>", "</think>"])
    return tiny_tokenizer


def make_model_handle(model, directory, name=None):
    """Return the tiny model with TRL's template `name`. Each template needs its own `directory`."""
    model_handle = ModelHandle(
        ModelSettings(str(model)), EngineSettings(device="cpu"), Store(directory)
    )
    model_handle.chat = ChatTokenizer(
        make_tokenizer(name) if name else _load_base_tokenizer(), tiny.LAYER_COUNT, None, [tiny.EOS]
    )
    return model_handle


def get_ids_and_labels(example):
    """Return the ids, and the labels without the first, whose token is never predicted."""
    scored = set(example.label_positions)
    return example.ids, [t if i in scored else -100 for i, t in enumerate(example.ids)][1:]


def get_trl_ids_and_labels(tokenizer, rows, loss):
    """Return each row's ids and labels from SFTTrainer's prepared dataset and collator."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    if isinstance(rows, list):
        rows = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    with tempfile.TemporaryDirectory() as directory:
        config = SFTConfig(
            directory,
            use_cpu=True,
            bf16=False,
            max_length=None,
            report_to=[],
            assistant_only_loss=loss == "assistant" and "prompt" not in rows.column_names,
            completion_only_loss=False if loss == "all" else None,
        )
        trainer = SFTTrainer(
            tiny.build_model(),
            config,
            train_dataset=rows,
            processing_class=copy.deepcopy(tokenizer),
        )
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    return [(b["input_ids"][0].tolist(), b["labels"][0, 1:].tolist()) for b in batches]


def load_rows(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if text[0] == "[" else list(map(json.loads, text.strip().split("\n")))


def convert_for_trl(row):
    """Convert a published row to TRL's format, independently of mapsim's parser."""
    if "prompt" in row:
        return row
    if "instruction" in row:
        prompt = "\n".join(filter(None, [row["instruction"], row["input"]]))
        messages = [make_message("user", prompt), make_message("assistant", row["output"])]
    elif "conversations" in row:
        roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
        messages = [
            make_message("assistant", "", tool_calls=[make_tool_call(turn["value"])])
            if turn["from"] == "function_call"
            else make_message(roles[turn["from"]], turn["value"])
            for turn in row["conversations"]
        ]
    else:
        messages = list(map(_flatten_content_parts, row["messages"]))
    return {"messages": messages, "tools": row.get("tools", "[]")}


def make_message(role, content, **extra_fields):
    return {"role": role, "content": content, **extra_fields}


def make_tool_call(text):
    return {"type": "function", "function": json.loads(text)}


def _flatten_content_parts(turn):
    if isinstance(turn["content"], str):
        return turn
    texts, reasoning, calls = (
        [part["value"] for part in turn["content"] if part["type"] == kind]
        for kind in ["text", "reasoning", "tool_call"]
    )
    extra_fields = {
        "reasoning_content": "".join(reasoning),
        "tool_calls": list(map(make_tool_call, calls)),
    }
    return make_message(
        turn["role"], "".join(texts), **{k: v for k, v in extra_fields.items() if v}
    )
