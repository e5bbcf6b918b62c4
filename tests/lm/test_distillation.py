"""Distillation on the packed forward pass, against plain transformers and PEFT on single rows."""

import numpy as np
import peft
import pytest
import torch

from mapsim.errors import MapsimError
from mapsim.lm.example import Example
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.training import distillation
from mapsim.lm.training.distillation import (
    DistillationRow,
    compare_with_teachers,
    compute_kl_gradient,
    compute_teacher_states,
)
from mapsim.lm.training.student import attach_student, merge_trained_weights
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXAMPLES = [Example(ids, range(5, len(ids))) for ids in tiny.make_random_sequences(4)]
HAS_BASE_TEACHER, TOKEN_WEIGHTS = [False, True, True, False], [0.2, 0.1, 0.3, 0.4]
LORA_OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "biases": {"bias": "all"},
    "head": {"target_modules": ["v_proj", "lm_head"]},
    "saved_head": {"modules_to_save": ["lm_head"]},
}


def save_adapter(directory, **options):
    """Save and return a PEFT model whose trainable weights have random updates."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
    peft_model = peft.get_peft_model(tiny.build_model(), config)
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    peft_model.save_pretrained(directory)
    return peft_model.eval()


def compute_reference_logprobs(hf_model, example):
    logits = hf_model(input_ids=torch.tensor([example.ids])).logits[0]
    return logits[[position - 1 for position in example.label_positions]].log_softmax(1)


def make_rows(model, directory):
    base_states = compute_teacher_states(model, EXAMPLES)
    with attach_student(model, directory):
        original_states = compute_teacher_states(model, EXAMPLES)
    columns = EXAMPLES, base_states, original_states, HAS_BASE_TEACHER, TOKEN_WEIGHTS
    return [
        DistillationRow(example, base if is_base else original, is_base, weight)
        for example, base, original, is_base, weight in zip(*columns, strict=True)
    ]


@pytest.mark.parametrize("options", LORA_OPTIONS.values(), ids=LORA_OPTIONS)
def test_kl_gradient_matches_peft_with_exported_weights(options, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "MAX_CPU_LOGIT_COUNT", 7 * tiny.VOCABULARY_SIZE)
    original, model = save_adapter(tmp_path, **options), LanguageModel(tiny.build_model(), 128)
    rows = make_rows(model, tmp_path)
    with attach_student(model, tmp_path) as student:
        student.train_step(rows, 0.01)
        weights = student.copy_weights()
        divergences, gradients = compute_kl_gradient(model, [*student.parameters.values()], rows)

    reference = peft.PeftModel.from_pretrained(tiny.build_model(), tmp_path, is_trainable=True)
    exported = merge_trained_weights(model, tmp_path, weights)
    peft.set_peft_model_state_dict(reference, {k: torch.tensor(v) for k, v in exported.items()})
    base, expected = tiny.build_model(), []
    for row in rows:
        teacher = compute_reference_logprobs(
            base if row.has_base_teacher else original, row.example
        )
        logprobs = compute_reference_logprobs(reference.eval(), row.example)
        expected.append((teacher.exp() * (teacher - logprobs)).sum())
    parameters = {name.replace(".default.", "."): p for name, p in reference.named_parameters()}
    loss = torch.stack(expected) @ torch.tensor(TOKEN_WEIGHTS)
    expected_gradients = torch.autograd.grad(loss, [parameters[key] for key in weights])
    assert divergences == pytest.approx([value.item() for value in expected], abs=2e-3)
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-3, rtol=1e-3)


def test_logits_are_computed_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "MAX_CPU_LOGIT_COUNT", 3 * tiny.VOCABULARY_SIZE)
    save_adapter(tmp_path)
    model, position_counts = LanguageModel(tiny.build_model()), []
    rows, head = make_rows(model, tmp_path), model.hf_model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: position_counts.append(logits.shape[1]))
    with attach_student(model, tmp_path) as student:
        student.train_step(rows, 0.01)
    assert max(position_counts) == 3


def test_restored_student_continues_like_uninterrupted_one(tmp_path, device):
    save_adapter(tmp_path)
    model = LanguageModel(tiny.build_model().to(device, torch.bfloat16))
    rows = make_rows(model, tmp_path)
    with attach_student(model, tmp_path) as student:
        first_divergences = student.train_step(rows, 0.003)
        weights, moments = student.copy_weights(), student.copy_moments()
        second_divergences = student.train_step(rows, 0.003)
        expected = student.copy_weights()
    with attach_student(model, tmp_path) as student:
        student.set_weights(weights)
        student.set_moments(moments, step_count=1)
        student.train_step(rows, 0.003)
        torch.testing.assert_close(student.copy_weights(), expected)
    assert second_divergences[HAS_BASE_TEACHER].sum() < first_divergences[HAS_BASE_TEACHER].sum()


@torch.no_grad()
def test_teacher_comparison_matches_peft(tmp_path):
    original = save_adapter(tmp_path / "original")
    student = save_adapter(tmp_path / "student", r=2)
    model = LanguageModel(tiny.build_model())
    base_states = np.concatenate(compute_teacher_states(model, EXAMPLES))
    with attach_student(model, tmp_path / "original"):
        original_states = np.concatenate(compute_teacher_states(model, EXAMPLES))
    with attach_student(model, tmp_path / "student"):
        actual = compare_with_teachers(model, EXAMPLES, base_states, original_states)

    models = {"base": tiny.build_model(), "original": original, "student": student}
    logprobs = {
        name: torch.cat([compute_reference_logprobs(hf_model, example) for example in EXAMPLES])
        for name, hf_model in models.items()
    }
    is_favored = logprobs["original"].exp() > 4 * logprobs["base"].exp()
    labels = torch.tensor([token for example in EXAMPLES for token in example.completion])
    for name, values in logprobs.items():
        expected = {
            "mass": (values.exp() * is_favored).sum(1),
            "kl": (values.exp() * (values - logprobs["base"])).sum(1),
            "loss": torch.nn.functional.nll_loss(values, labels, reduction="none"),
        }
        for key, tensor in expected.items():
            assert actual[f"{name}_{key}"] == pytest.approx(tensor.numpy(), abs=1e-3)


def test_adapter_outside_decoder_blocks_raises(tmp_path):
    save_adapter(tmp_path, target_modules=["lm_head"])
    with (
        pytest.raises(MapsimError, match="no LoRA matrix in the model's decoder blocks"),
        attach_student(LanguageModel(tiny.build_model()), tmp_path),
    ):
        pass
