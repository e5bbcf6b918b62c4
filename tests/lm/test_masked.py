"""Tests of `MaskedModel` against unbatched forward passes."""

import numpy as np
import pytest
import torch

from mapsim.lm.inference.masked_model import MaskedModel
from tests.contextuality import masked


def make_padded_inputs(count=40):
    rng = np.random.default_rng(0)
    token_ids = rng.integers(5, len(masked.VOCABULARY), (count, 12))
    token_ids[rng.random(token_ids.shape) < 0.2] = -1
    mask_positions = rng.integers(0, 12, count)
    token_ids[np.arange(count), mask_positions] = 4
    return token_ids, mask_positions, rng.integers(5, len(masked.VOCABULARY), (count, 2))


def compute_reference_logit_diffs(hf_model, token_ids, mask_positions, candidate_ids):
    logit_diffs = []
    for ids, column, (first, second) in zip(token_ids, mask_positions, candidate_ids, strict=True):
        with torch.no_grad():
            logits = hf_model(input_ids=torch.tensor(ids[ids >= 0])[None]).logits[0]
        mask_logits = logits[(ids[:column] >= 0).sum()]
        logit_diffs.append(float(mask_logits[first] - mask_logits[second]))
    return logit_diffs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "model_type", ["bert", "roberta", "electra", "distilbert", "albert", "deberta-v2", "modernbert"]
)
def test_batched_logit_diffs_match_reference(model_type, device):
    hf_model, inputs = masked.build_model(model_type), make_padded_inputs()
    expected = compute_reference_logit_diffs(hf_model, *inputs)
    model = MaskedModel(hf_model.to(device), batch_tokens=50)
    assert model.compute_logit_diffs(*inputs) == pytest.approx(expected, abs=2e-4)
    assert np.std(expected) > 0.1


def test_float16_logit_diffs_approximate_float32():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model, inputs = MaskedModel(masked.build_model().cuda()), make_padded_inputs()
    assert (
        0
        < abs(
            model.compute_logit_diffs(*inputs, use_float16=True)
            - model.compute_logit_diffs(*inputs)
        ).max()
        < 0.05
    )
