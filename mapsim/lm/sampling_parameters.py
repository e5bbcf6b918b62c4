"""The parameters that turn a model's logits into its next token. This module needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SamplingParameters:
    """The fields mean what they do in transformers' `GenerationConfig`.

    The defaults sample from the model's full distribution.
    """

    temperature: float = 1.0
    """0 selects greedy decoding."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps all tokens."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Applies to the tokens of both the prompt and the completion."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0


FULL_DISTRIBUTION = SamplingParameters()
