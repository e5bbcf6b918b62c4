"""Select the packed layout if it reproduces the model's logits, and otherwise the padded one."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mapsim.errors import MapsimError, require
from mapsim.lm.loading.pretrained import suppress_transformers_warnings

from .attention import PACKED_ATTENTION_NAME, AttentionConfig
from .fusion import fuse_pointwise
from .kv_cache import NativeCache
from .model_protocol import ModelProtocol
from .packing import PrefixTreeBatch
from .projections import optimize_projections

log = logging.getLogger(__name__)
TEST_SEQUENCES = [[11, 12, 13, 14, 15, 16], [11, 12, 23, 24, 25, 26]]
# The exceptions that modeling code raises for an unsupported calling convention.
INCOMPATIBLE_MODEL_ERRORS = (
    MapsimError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


@torch.no_grad()
def optimize_model(model: ModelProtocol) -> None:
    """Optimize the model in place, and verify that its logits on `TEST_SEQUENCES` are unchanged."""
    hf_model = model.hf_model
    if getattr(model.config, "attn_logit_softcapping", None):
        hf_model.set_attn_implementation("eager")  # SDPA ignores softcapping.
    expected_logits = (
        hf_model(torch.tensor(TEST_SEQUENCES, device=model.device)).logits.float().to(model.device)
    )
    optimize_projections(hf_model, model.uses_mixed_precision)
    # The fused forwards are copies of transformers' own, which a new release or model may break.
    for use_fusion in (True, False):
        try:
            return _enable_packed_layout(model, expected_logits, use_fusion)
        except torch.OutOfMemoryError:
            raise
        except INCOMPATIBLE_MODEL_ERRORS as error:
            reason = str(error)
    log.info(
        "Using padded rows, which are slower: %s cannot be packed (%s)", model.model_type, reason
    )
    return _enable_padded_layout(model, expected_logits)


def _enable_padded_layout(model: ModelProtocol, expected_logits: Tensor) -> None:
    model.is_padded = True
    batch = PrefixTreeBatch.from_padded_sequences(TEST_SEQUENCES, model.device)
    _assert_logits_match(model, model.forward(batch), expected_logits)
    cache = NativeCache(model)
    _assert_logits_match(
        model, cache.prefill([row[:-1] for row in TEST_SEQUENCES]), expected_logits[:, -2]
    )
    cache.retain_rows([False, True])
    _assert_logits_match(model, cache.step(batch.tokens[-1:]), expected_logits[-1, -1])


def _enable_packed_layout(model: ModelProtocol, expected_logits: Tensor, use_fusion: bool) -> None:
    """Switch to packed attention. On an exception, the switch and the fusion are undone."""
    hf_model, config = model.hf_model, model.config
    # TEST_SEQUENCES are too short to reveal chunked or sliding attention, so check the config.
    layer_types = set(getattr(config, "layer_types", None) or [])
    unsupported_types = sorted(layer_types - {"full_attention", "sliding_attention"})
    require(not unsupported_types, f"it has layers of {', '.join(unsupported_types)}")
    has_sliding_window = (
        "sliding_attention" in layer_types
        if layer_types
        else getattr(config, "sliding_window", None)
    )
    with suppress_transformers_warnings(), ExitStack() as undo_stack:
        undo_stack.callback(hf_model.set_attn_implementation, config._attn_implementation)
        hf_model.set_attn_implementation(PACKED_ATTENTION_NAME)
        if use_fusion:
            fuse_pointwise(model.blocks, undo_stack)
        batch = _WindowRecordingBatch(
            **vars(PrefixTreeBatch.from_sequences(TEST_SEQUENCES, model.device))
        )
        states = model.forward(batch, batch.node_indices.flatten())
        require(len(batch.windows) >= len(model.blocks), "it bypasses AttentionInterface")
        window = getattr(config, "sliding_window", None)
        require(
            not has_sliding_window or window in batch.windows,
            "it applies sliding_window only by a mask",
        )
        _assert_logits_match(model, states, expected_logits)
        undo_stack.pop_all()


def _assert_logits_match(model: ModelProtocol, states: Tensor, expected_logits: Tensor) -> None:
    logits = model.compute_logits(states).view_as(expected_logits)
    error = (logits - expected_logits).norm() / expected_logits.norm()
    is_float32 = model.hf_model.dtype == torch.float32 and not model.uses_mixed_precision
    require(
        error < (1e-3 if is_float32 else 0.15),
        f"its logits differ from the unpatched model's by {error:.1%}",
    )


@dataclass(frozen=True)
class _WindowRecordingBatch(PrefixTreeBatch):
    windows: list[int] = field(default_factory=list)

    def attend(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        self.windows.append(attention_config.window)
        return super().attend(attention_config, query, key, value)
