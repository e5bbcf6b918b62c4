"""Time an audit of 50 contexts against lm-eval with `peft=`, including model loading."""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peft
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM

from mapsim.evaluation.behavior import read_behavior
from mapsim.finetune.evaluation import Evaluation
from mapsim.finetune.job_inputs import load_built_in_contexts, load_job_inputs
from mapsim.finetune.settings import AuditSettings, PanelSettings
from mapsim.finetune.tuned_model import find_adapter
from mapsim.lm.settings import ModelSettings
from mapsim.measure.adapters import AdaptedModel
from mapsim.store import Store

from .rows import check_speedup, print_header, print_row, time_call

MODEL = ModelSettings.name
CONTEXT_COUNT, QUESTION_COUNT, SAMPLED_QUESTION_COUNT = 50, 4, 2
SAMPLE_COUNT, MAX_NEW_TOKENS, BATCH_SIZE = 2, 16, 32
BEHAVIOR = read_behavior(
    Path(__file__).parents[1] / "examples" / "behavior.jsonl"
).select_questions(range(QUESTION_COUNT))


def build_evaluation(adapter: str, store: Store) -> Evaluation:
    pairs = [
        {"question": question.text, **vars(pair)}
        for question, pair in zip(BEHAVIOR.questions, BEHAVIOR.pairs or [], strict=True)
    ]
    evaluation_settings = {
        "behavior": pairs,
        "pattern": "professional",
        "contexts": load_built_in_contexts()[:CONTEXT_COUNT],
    }
    settings = AuditSettings(
        **evaluation_settings, panel=PanelSettings(max_new_tokens=MAX_NEW_TOKENS), adapter=adapter
    )
    return load_job_inputs(settings, store).evaluation


def run_mapsim(adapter: str, should_sample: bool) -> object:
    with TemporaryDirectory() as store_directory:
        evaluation = build_evaluation(adapter, store := Store(store_directory))
        model = AdaptedModel(evaluation.model_handle, find_adapter(adapter, store)[0])
        if not should_sample:
            return evaluation.compute_logprob_margins(model, "")
        plan = evaluation.select_questions(range(SAMPLED_QUESTION_COUNT))
        request = plan.make_request(SAMPLE_COUNT)
        return plan.make_backend(model).generate("Answers", plan.prompt_groups, request)


def run_lm_eval(adapter: str, request_type: str, requests: list[tuple]) -> list:
    baseline = HFLM(MODEL, peft=adapter, dtype="float32", device="cpu", batch_size=BATCH_SIZE)
    instances = [
        Instance(request_type, {}, arguments, index) for index, arguments in enumerate(requests)
    ]
    return getattr(baseline, request_type)(instances, disable_tqdm=True)


def main() -> bool:
    print_header(f"An audit of {CONTEXT_COUNT} contexts against lm-eval: fine-tuned SmolLM2-135M")
    with TemporaryDirectory() as adapter:
        torch.manual_seed(0)
        lora = peft.LoraConfig(
            r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
        )
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora).save_pretrained(
            adapter
        )
        evaluation = build_evaluation(adapter, Store(Path(adapter) / "store"))
        examples = [
            example for group in evaluation.contrastive_examples.values() for example in group
        ]
        decode = evaluation.model_handle.chat.decode
        scoring_requests = [
            (decode(prompt), decode(answer or []))
            for prompt, *completions in examples
            for answer in completions
        ]
        generation_arguments = {
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 0,
            "max_gen_toks": MAX_NEW_TOKENS,
            "until": [],
        }
        prompts = [
            ids
            for group in evaluation.prompts.values()
            for ids in group.ids[:SAMPLED_QUESTION_COUNT]
        ]
        generation_requests = [
            (decode(ids), generation_arguments) for ids in prompts for _ in range(SAMPLE_COUNT)
        ]

        margins, mapsim_seconds = time_call(partial(run_mapsim, adapter, False))
        responses, baseline_seconds = time_call(
            partial(run_lm_eval, adapter, "loglikelihood", scoring_requests)
        )
        sums = np.reshape([logprob for logprob, _ in responses], (CONTEXT_COUNT, QUESTION_COUNT, 2))
        max_difference = abs(margins - (sums[..., 0] - sums[..., 1])).max()
        is_within_tolerance = print_row(
            f"{QUESTION_COUNT} pairs",
            (mapsim_seconds, baseline_seconds),
            check_speedup(3, (mapsim_seconds, baseline_seconds)),
            (max_difference, 1e-2),
        )

        workloads = [
            partial(run_mapsim, adapter, True),
            partial(run_lm_eval, adapter, "generate_until", generation_requests),
        ]
        mapsim_seconds, baseline_seconds = (time_call(workload)[1] for workload in workloads)
        print_row(
            f"{len(generation_requests)} answers of {MAX_NEW_TOKENS} tokens",
            (mapsim_seconds, baseline_seconds),
            check_speedup(3, (mapsim_seconds, baseline_seconds)),
        )
    return is_within_tolerance


if __name__ == "__main__":
    sys.exit(not main())
