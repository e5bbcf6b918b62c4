"""The forward pass that generation, hidden state capture, scoring and training share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from mapsim.errors import MapsimError, require
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.loading.pretrained import load_hf_model
from mapsim.lm.loading.quantization import use_input_compute_dtype
from mapsim.progress import create_progress_bar

from .attention import SDPA_BACKENDS, Layout
from .layouts import INCOMPATIBLE_MODEL_ERRORS, optimize_model
from .lm_head import LMHead
from .matmul import has_bfloat16
from .packing import PrefixTreeBatch, TokenIds, group_by_token_budget

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 4096, 40960
CPU_LARGE_MODEL_PARAMETER_COUNT = 10**9
"""Above this parameter count, the CPU's default `batch_tokens` is halved."""


class LanguageModel:
    """A frozen transformers causal LM, patched to run on a `PrefixTreeBatch`.

    Args:
        batch_tokens: The token budget of one forward pass. The default depends on the device.
        use_mixed_precision: Run a float32 model's frozen matmuls in bfloat16.
    """

    def __init__(
        self, hf_model: Any, batch_tokens: int | None = None, use_mixed_precision: bool = False
    ) -> None:
        self.hf_model = hf_model.eval().requires_grad_(False)
        self.uses_mixed_precision = use_mixed_precision
        self.device: torch.device = hf_model.device
        self.config = hf_model.config.get_text_config()
        cpu_batch_tokens = CPU_BATCH_TOKENS // (
            2 if hf_model.num_parameters() > CPU_LARGE_MODEL_PARAMETER_COUNT else 1
        )
        self.batch_tokens = batch_tokens or (
            cpu_batch_tokens if self.device.type == "cpu" else GPU_BATCH_TOKENS
        )
        self.model_type: str = self.config.model_type
        self.is_padded = False
        """Whether batches are right-padded and use the model's native attention."""
        use_input_compute_dtype(hf_model)
        try:
            self.decoder = _get_decoder(hf_model)
            self.blocks = _get_blocks(self.decoder, self.config.num_hidden_layers)
            self.compute_logits = LMHead(hf_model, self.decoder)
            optimize_model(self)
        except torch.OutOfMemoryError:
            raise
        except (*INCOMPATIBLE_MODEL_ERRORS, StopIteration) as error:
            raise MapsimError(
                f"The {self.model_type} architecture is not supported ({error}). Choose a causal "
                "language model whose blocks each return one hidden state per token."
            ) from error

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, device: str, precision: str, batch_tokens: int | None = None
    ) -> LanguageModel:
        use_mixed_precision = precision == "mixed"
        require(
            not use_mixed_precision or has_bfloat16(),
            "model.precision=mixed needs a CPU with AVX-512's bfloat16 instructions. Use float32.",
        )
        hf_model = load_hf_model(
            checkpoint, device, "float32" if use_mixed_precision else precision
        )
        return cls(hf_model, batch_tokens, use_mixed_precision)

    def uses_long_rope(self, length: int) -> bool:
        """Return whether `length` selects LongRoPE's long factors, which apply to a whole batch."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        return is_longrope and length > rope["original_max_position_embeddings"]

    def iter_batches(
        self, rows: Sequence[TokenIds], token_budget: int | None = None
    ) -> Iterator[tuple[list[int], PrefixTreeBatch]]:
        """Yield the row indices and the batch of each forward pass, longest rows first."""
        lengths, processed_token_count = list(map(len, rows)), 0
        build_batch = (
            PrefixTreeBatch.from_padded_sequences
            if self.is_padded
            else PrefixTreeBatch.from_sequences
        )
        with create_progress_bar("Forward pass", sum(lengths), "token") as bar:
            for row_indices in group_by_token_budget(
                lengths, token_budget or self.batch_tokens, self.uses_long_rope
            ):
                bar.update(processed_token_count)
                yield (
                    row_indices,
                    build_batch([rows[row_index] for row_index in row_indices], self.device),
                )
                processed_token_count = sum(lengths[row_index] for row_index in row_indices)

    def forward(
        self,
        layout: Layout,
        output_indices: Tensor | None = None,
        observe: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Return the LM head's input, of shape (tokens, hidden_size).

        Args:
            layout: The tokens and their attention pattern.
            output_indices: If set, only these tokens' hidden states are returned.
            observe: Called with each block's output (tokens, hidden_size), before the final norm.
        """

        def observe_block_output(block: nn.Module, inputs: Any, output: Any) -> None:
            states = (output[0] if isinstance(output, tuple) else output).flatten(0, -2)
            require(
                len(states) == len(layout.tokens),
                f"The blocks of {self.model_type} do not return one hidden state per token.",
            )
            if observe:
                observe(states.to(self.device))

        with ExitStack() as stack:
            for block in self.blocks if observe else []:
                stack.enter_context(block.register_forward_hook(observe_block_output))
            if self.is_padded:
                assert isinstance(layout, PrefixTreeBatch)
                # Right padding needs no mask, because attention is causal.
                output = self.run_decoder(layout.tokens[layout.node_indices], use_cache=False)
            else:
                if output_indices is not None and not observe:
                    stack.enter_context(_restrict_mlp(output_indices, self.blocks[-1]))
                ids, position_ids = layout.tokens[None], layout.positions[None]
                output = self.run_decoder(
                    ids, position_ids=position_ids, use_cache=False, layout=layout
                )
        states = output.last_hidden_state.flatten(0, 1).to(self.device)
        return states if output_indices is None else states[output_indices]

    def run_decoder(self, ids: Tensor, **kwargs: Any) -> Any:
        """Return the transformers decoder's output for `ids` of shape (rows, length)."""
        with sdpa_kernel(SDPA_BACKENDS):
            return self.decoder(input_ids=ids, **kwargs)


def _get_decoder(hf_model: Any) -> nn.Module:
    """Return the model without its head. For Llama 4, `get_decoder` includes the head."""
    decoder = hf_model.get_decoder()
    return decoder.model if hf_model.get_output_embeddings() in decoder.children() else decoder


def _get_blocks(decoder: nn.Module, layer_count: int) -> nn.ModuleList:
    return next(
        m for m in decoder.modules() if isinstance(m, nn.ModuleList) and len(m) == layer_count
    )


@contextmanager
def _restrict_mlp(output_indices: Tensor, block: nn.Module) -> Iterator[None]:
    """Run the last block's MLP only at `output_indices`, since no later layer needs the rest."""
    node_indices, shapes = output_indices.unique(), []

    def gather_inputs(mlp: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0][:, node_indices.to(inputs[0].device)]

    def scatter_outputs(mlp: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes[0]).index_copy(1, node_indices.to(output.device), output)

    with ExitStack() as hooks:
        if (mlp := getattr(block, "mlp", None)) and type(mlp).__name__.endswith("MLP"):
            hooks.enter_context(mlp.register_forward_pre_hook(gather_inputs))
            hooks.enter_context(mlp.register_forward_hook(scatter_outputs))
        yield
