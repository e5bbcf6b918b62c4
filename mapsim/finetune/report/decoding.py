"""The sentences that state how a job's answers were decoded."""

from dataclasses import asdict

from mapsim.finetune.decoding_config import DecodingConfig
from mapsim.finetune.evaluation import Evaluation
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION
from mapsim.report.prose import format_list


def describe_local_decoding(evaluation: Evaluation) -> str:
    """Return `describe_decoding` for a local model that is compared with its adapters."""
    return describe_decoding(
        evaluation.decoding,
        evaluation.max_new_tokens,
        has_scorer=evaluation.behavior.scorer is not None,
        bypasses_vllm=evaluation.model_handle.engine_name == "vllm",
    )


def describe_decoding(
    decoding: DecodingConfig, max_new_tokens: int, *, has_scorer: bool, bypasses_vllm: bool
) -> str:
    """State the sampling parameters, where they came from, and the token limit.

    Args:
        has_scorer: Whether answers are scored. Only then are greedy answers decoded too.
        bypasses_vllm: Whether the engine is vLLM, but an adapter kept the job from using it.
    """
    server_default_keys = decoding.server_default_keys
    values = [
        f"{key} {value:g}"
        for key, value in asdict(decoding.parameters).items()
        if key not in server_default_keys
        and (
            key == "temperature" or server_default_keys or value != getattr(FULL_DISTRIBUTION, key)
        )
    ]
    method = "decoded greedily" if decoding.parameters.is_greedy else "sampled"
    action = f"{method} with {format_list(values)}" if values else "generated"
    sentences = [f"Answers were {action}, up to {max_new_tokens:,} tokens."]
    if decoding.inherited_keys:
        keys = format_list(list(decoding.inherited_keys))
        sentences.append(f"The model's generation_config.json set {keys}.")
    if server_default_keys:
        sentences.append(
            f"The requests left {format_list(list(server_default_keys))} to the server, whose "
            "defaults are unknown."
        )
    if decoding.is_greedy_by_default and has_scorer:
        sentences.append(
            "The model's config does not set do_sample, so generate() decodes it greedily, and "
            "greedy answers were scored too."
        )
    if bypasses_vllm:
        sentences.append("Both models ran on transformers, since adapters do not run on vLLM.")
    return " ".join(sentences)
