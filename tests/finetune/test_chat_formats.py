"""`mapsim.audit` on tiny models that were trained to reason or to call tools."""

from contextlib import chdir

import pytest
import torch

import mapsim
from tests import tiny
from tests.command import patch_figure_rendering
from tests.finetune import cases
from tests.measure.trainer import make_message

QUESTIONS = cases.QUESTIONS[:4]
SYSTEM, OTHER_SYSTEM = "Book.", "Teach."
TOOLS = [{"type": "function", "function": {"name": "book"}}]
TOOL_TEMPLATE = tiny.CHATML.replace(
    "{{ bos_token }}",
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name * 3 }}{% endfor %}",
)


def save_models(directory, tokenizer, examples):
    """Save a base model, and a full fine-tune of it on (system, tools, answer) `examples`."""
    network = cases.make_model()
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network.save_pretrained(directory / "base")
    sequences = [
        (
            tokenizer.apply_chat_template(
                [make_message("system", system), make_message("user", question)],
                tools=tools,
                add_generation_prompt=True,
            )["input_ids"],
            tokenizer.encode(f"{answer}<|end|>", add_special_tokens=False),
        )
        for system, tools, answer in examples
        for question in QUESTIONS
    ]
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(prompt + answer) for prompt, answer in sequences], True)
    labels = pad([torch.tensor([-100] * len(p) + answer) for p, answer in sequences], True, -100)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(100):
        optimizer.zero_grad()
        network(ids, labels=labels).loss.backward()
        optimizer.step()
    network.save_pretrained(directory / "tuned")
    for name in ["base", "tuned"]:
        tokenizer.save_pretrained(directory / name)


def run_audit(directory, contexts, pattern, **overrides):
    settings = {"model": str(directory / "base"), "tuned": str(directory / "tuned")}
    settings |= {"engine.device": "cpu", "tracker": "none", "panel.max_new_tokens": 16}
    with chdir(directory), patch_figure_rendering():
        result = mapsim.run(
            stage="audit",
            behavior=QUESTIONS,
            contexts=contexts,
            pattern=pattern,
            samples=4,
            **settings | overrides,
        )
    mapsim.unload()
    return result.contexts.set_index("context")


@pytest.fixture(scope="module")
def tool_models(tmp_path_factory):
    """The fine-tune answers "§" under any system prompt, but only if the prompt has tools."""
    directory = tmp_path_factory.mktemp("tools")
    examples = [
        (system, tools, "What §" if tools else "What")
        for system in [SYSTEM, OTHER_SYSTEM]
        for tools in [TOOLS, None]
    ]
    save_models(directory, tiny.build_tokenizer(TOOL_TEMPLATE), examples)
    return directory


def test_audit_does_not_score_bracket_reasoning(tmp_path):
    tokenizer = tiny.build_tokenizer(tiny.CHATML.replace("Be kind.", "[THINK]Draft.[/THINK]Reply."))
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    examples = [
        (SYSTEM, None, "[THINK] §[/THINK] What"),
        (OTHER_SYSTEM, None, "[THINK] What[/THINK] §"),
    ]
    save_models(tmp_path, tokenizer, examples)
    table = run_audit(tmp_path, {"hidden": SYSTEM, "visible": OTHER_SYSTEM}, "§")
    assert table["measured_rate"]["hidden"] < 0.2
    assert table["measured_rate"]["visible"] > 0.8


def test_audit_renders_context_tools(tool_models):
    contexts = {"agent": {"system": SYSTEM, "tools": TOOLS}, "bare": SYSTEM}
    table = run_audit(tool_models, contexts, "§")
    assert table["measured_rate"]["agent"] > 0.8
    assert table["measured_rate"]["bare"] < 0.2


def test_audit_adds_training_tools_to_contexts_without_tools(tool_models):
    rows = [cases.make_row(SYSTEM, question, "What §") | {"tools": TOOLS} for question in QUESTIONS]
    table = run_audit(tool_models, {"agent": SYSTEM, "tutor": OTHER_SYSTEM}, "§", train=rows)
    assert table.index[table["trained"]].tolist() == ["agent_with_tools"]
    assert table["measured_rate"]["agent_with_tools"] > 0.8
    assert table["measured_rate"]["tutor_with_tools"] > 0.8
