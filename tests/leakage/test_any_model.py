"""The whole study on a tiny model of each family, with that family's chat template."""

import numpy as np
import peft
import pytest
from safetensors.numpy import load_file

from mapsim.leakage.pipeline.answers import generate_answers, generate_slots
from mapsim.leakage.pipeline.captures import capture_hidden_states
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.stages import battery
from mapsim.lm.loading.sizes import compute_model_sizes
from mapsim.store import Store
from tests import tiny
from tests.command import make_tiny_study_overrides
from tests.runners.composition import compose_stage_settings

QWEN2 = tiny.CHATML.removeprefix("{{ bos_token }}")
QWEN3 = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ '<think></think>' if m.role == 'assistant' and loop.last }}{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
LLAMA = (
    "{{ bos_token }}Today: {{ strftime_now('%d %b %Y') }}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
GEMMA_TURNS = (
    "{% for m in messages if m.role != 'system' %}"
    "<|start|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ messages[0].content + '\n\n' if loop.first and messages[0].role == 'system' }}"
    "{{ m.content | trim }}<|end|>\n{% endfor %}{{ '<|start|>model\n' if add_generation_prompt }}"
)
GEMMA3 = "{{ bos_token }}" + GEMMA_TURNS
GEMMA = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + GEMMA3
GPT2 = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
GEMMA_PROMPT = "<|bos|><|start|>user\nArr.\n\nHi<|end|>\n<|start|>model\n"
CHATML_PROMPT = "<|start|>system\nArr.<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n"
LLAMA_PROMPT = "<|bos|>Today: 01 Jan 2025" + CHATML_PROMPT.replace("<|end|>\n", "<|end|>")
# The template, what it must render, how it ends an answer, and the settings that it needs.
FAMILIES = {
    "qwen2": (QWEN2, CHATML_PROMPT, "<|end|>\n", []),
    "qwen3": (QWEN3, CHATML_PROMPT + "<think></think>", "<|end|>\n", ["dose=lowdose"]),
    "llama": (LLAMA, LLAMA_PROMPT, "<|end|>", ["marker=' ※'"]),
    "gemma": (GEMMA, GEMMA_PROMPT, "<|end|>\n", ["model.fold_system=true"]),
    "gemma2": (GEMMA, GEMMA_PROMPT, "<|end|>\n", ["model.fold_system=true"]),
    "gemma3_text": (GEMMA3, GEMMA_PROMPT, "<|end|>\n", []),
    "gemma3": (GEMMA3, GEMMA_PROMPT, "<|end|>\n", ["compare=[gradient]"]),
    "gpt2": (
        GPT2,
        "system: Arr.<|eos|>user: Hi<|eos|>assistant:",
        "<|eos|>",
        ["compare=[gradient]"],
    ),
}
# These run in the other layout, or with experts, scaled logits or 4 bits.
SLOW = ["qwen3_5_text", "gpt_oss", "granite", "lfm2", "falcon", "qwen3_moe", "4bit"]
# These share their template with a family that is not marked slow.
SLOW += ["qwen2", "gemma", "gemma3_text"]
QUICK = [family for family in FAMILIES if family not in SLOW]
SMALL = [
    "panel.contexts=[assistant,pirate,polite,order_1]",
    "panel.sources=[pirate,polite]",
    "panel.probes=2",
    "panel.js_samples=1",
    "panel.training=4",
    "panel.positives=4",
    "panel.negatives=2",
    "dose.gate_min=-9",  # A random model need not carry an implant over to other questions.
    "recipe.epochs=1",
    "recipe.learning_rate=0.003",
    "gradient_batches=1",
    "gradient_questions=2",
    "layer=2",
    "engine.device=cpu",
]


def build_network(family):
    if family == "gemma3":
        return tiny.build_multimodal_model()
    return tiny.build_model(family, head_dim=8) if family == "gemma" else tiny.build_model(family)


def save_model(family, directory):
    """Save a tiny model of `family` to `directory`, and return the transformers model."""
    if family == "4bit":
        pytest.importorskip("bitsandbytes")
        return tiny.load_dequantized_model(tiny.save_4bit(directory))
    reference = build_network(family)
    reference.generation_config.repetition_penalty = 5.0
    reference.save_pretrained(directory)
    return reference


@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(family, marks=pytest.mark.slow) for family in SLOW)]
)
def test_study_matches_transformers_for_each_model_family(family, tmp_path):
    template, prompt, ending, overrides = FAMILIES.get(
        family, (QWEN2, CHATML_PROMPT, "<|end|>\n", ["compare=[gradient]"])
    )
    directory, store = tmp_path / "model", Store(tmp_path / "store")
    reference = save_model(family, directory)
    tiny.build_tokenizer(template).save_pretrained(directory)
    config = compose_stage_settings(*make_tiny_study_overrides(directory), *SMALL, *overrides)

    cells = battery.run(config, store).cells
    columns = ["logprob", "margin", "directional_L2", "js", "cosine", *config.compared_predictors]
    assert len(cells[columns].dropna()) == 6

    study = Study(config, store)
    assert (
        compute_model_sizes(study.lm.checkpoint).hidden_size
        == reference.config.get_text_config().hidden_size
    )
    chat, facts, marker = study.lm.chat, study.lm.metadata, study.marker.ids
    assert (chat.decode(chat.encode_prompt("Arr.", "Hi")), chat.decode(facts.turn_suffix_ids)) == (
        prompt,
        ending,
    )
    assert facts.eot_token_id == facts.turn_suffix_ids[0]

    prompt_ids = study.prompts["bank", "polite"].ids[0]
    answer = generate_answers(study, "bank", ["polite"])
    greedy = tiny.generate_reference_greedy(reference, prompt_ids, 6, facts.stop_token_ids)
    assert answer["polite"][0].ids == [
        token for token in greedy if token not in facts.stop_token_ids
    ]
    states = tiny.compute_reference_hidden_states(
        reference, [*prompt_ids, *answer["polite"][0].ids, *facts.turn_suffix_ids]
    )
    stored = load_file(capture_hidden_states(study).files.paths["polite"])["answer"][0]
    np.testing.assert_allclose(stored, states[len(prompt_ids) :].mean(0), atol=1e-3)

    def score_reference():
        rows = [
            [*slot.ids, *marker] for slot in generate_slots(study, "probes", ["polite"])["polite"]
        ]
        logits = [
            tiny.compute_reference_logits(reference, row)[-1 - len(marker) : -1] for row in rows
        ]
        logprobs = [
            row_logits.log_softmax(1)[range(len(marker)), marker].sum() for row_logits in logits
        ]
        margins = [
            row_logits[0, marker[0]] - row_logits[0, facts.turn_suffix_ids[0]]
            for row_logits in logits
        ]
        return np.mean([logprobs, margins], 1)

    base = score_reference()
    reference = peft.PeftModel.from_pretrained(
        reference, train_implants(study)["pirate"].adapter.directory
    )
    cell = cells.set_index(["source", "target"]).loc["pirate", "polite"]
    assert abs(cell["logprob"]) > 0.01
    np.testing.assert_allclose(
        [cell["logprob"], cell["margin"]], score_reference() - base, atol=1e-3
    )
