"""The vLLM subprocess with a mock package, and with the real one if it is installed."""

import json
import os
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from mapsim.errors import MapsimError
from mapsim.lm import gpus, settings
from mapsim.lm.example import Example
from mapsim.lm.handle import ModelHandle
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_sequence_logprobs
from mapsim.lm.sampling_parameters import SamplingParameters
from mapsim.lm.settings import EngineSettings, ModelSettings, TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.vllm_backend.vllm_engine import ENVIRONMENT
from mapsim.lm.vllm_backend.vllm_worker import Worker
from mapsim.store import Store
from tests import tiny

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")

# The mock returns each prompt without its first token, and logs each call's pid and environment.
MOCK_VLLM_SOURCE = """
import json, os, pathlib
from types import SimpleNamespace as SamplingParams

def log_call(call, **fields):
    print("noise on stdout")
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        names = ["CUDA_VISIBLE_DEVICES", "VLLM_NO_USAGE_STATS"]
        fields |= {name: os.environ[name] for name in names}
        print(json.dumps({"call": call, "pid": os.getpid(), **fields}), file=file)

class LLM:
    def __init__(self, **options): log_call("start", **options)
    def sleep(self, level): log_call("sleep")
    def wake_up(self): log_call("wake")
    def generate(self, prompts, sampling, use_tqdm):
        log_call("generate", seeds=[row.seed for row in sampling], sampling=vars(sampling[0]))
        rows = [prompt["prompt_token_ids"] for prompt in prompts]
        if rows == [[-1]]: raise ValueError("out of vocabulary")
        if rows == [[-3]]: raise ValueError("Free memory on device is less than desired")
        if rows == [[-4]]: raise ValueError("larger than the available KV cache memory")
        if rows == [[-2]]: os._exit(1)
        return [SamplingParams(outputs=[SamplingParams(token_ids=ids[1:])]) for ids in rows]
"""


@pytest.fixture
def read_calls(tmp_path, monkeypatch):
    """Install the mock vLLM and two mock GPUs, and return a function that reads the call log."""
    site_directory = tmp_path / "site"
    (site_directory / "vllm-0.dist-info").mkdir(parents=True)
    (site_directory / "vllm-0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0\n")
    (site_directory / "vllm.py").write_text(MOCK_VLLM_SOURCE)
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(settings, "count_gpus", lambda: 2)
    return lambda: list(map(json.loads, (site_directory / "calls").read_text().splitlines()))


@pytest.fixture
def make_handle(tiny_model, tmp_path):
    return lambda precision="auto", **engine: ModelHandle(
        ModelSettings(str(tiny_model), precision=precision),
        EngineSettings(**engine),
        Store(tmp_path),
    )


def test_vllm_is_selected_on_gpu_and_with_device_none(read_calls, make_handle):
    keys = {
        device: make_handle(device=device).make_cache_key("", "").inputs
        for device in ["cpu", "auto", "none"]
    }
    assert (keys["cpu"]["engine"], keys["cpu"]["precision"]) == ("transformers", "float32")
    assert (keys["auto"]["engine"], keys["auto"]["precision"]) == ("vllm", "bfloat16")
    assert keys["none"] == keys["auto"]
    with pytest.raises(MapsimError, match="needs a GPU"):
        make_handle(name="vllm", device="cpu").generate([[1]], 2)


def test_worker_starts_once_sleeps_for_transformers_and_exits(read_calls, make_handle, monkeypatch):
    def mock_load(*_):
        assert read_calls()[-1]["call"] == "sleep"
        return LanguageModel(tiny.build_model())

    monkeypatch.setattr(LanguageModel, "load", mock_load)
    model_handle = make_handle(device="cuda:1")
    assert model_handle.generate([[9, 7, 8], [9, tiny.END_OF_TURN]], 2) == [
        [7, 8],
        [tiny.END_OF_TURN],
    ]
    assert model_handle.model is model_handle.model
    model_handle.generate([[9, 7]] * 3, 1, seeds=[[0, 1], [0, 2], [0, 1]])
    assert "model" not in vars(model_handle)

    start, greedy, *_, sampled = read_calls()
    assert [call["call"] for call in read_calls()] == [
        "start",
        "generate",
        "sleep",
        "wake",
        "generate",
    ]
    assert (start["CUDA_VISIBLE_DEVICES"], start["VLLM_NO_USAGE_STATS"]) == ("5", "1")
    assert (start["generation_config"], start["enable_lora"]) == ("vllm", False)
    assert start["trust_remote_code"] is False
    assert (start["language_model_only"], start.get("skip_tokenizer_init")) == (True, None)
    assert (greedy["sampling"]["max_tokens"], greedy["sampling"]["temperature"]) == (2, 0)
    assert greedy["seeds"] == [None, None]
    assert sampled["seeds"][0] == sampled["seeds"][2] != sampled["seeds"][1]
    assert start["pid"] != os.getpid()
    assert psutil.pid_exists(start["pid"])
    del model_handle
    assert not psutil.pid_exists(start["pid"])


def test_sampling_parameters_reach_vllm(read_calls, make_handle):
    model_handle, sampling = make_handle(), SamplingParameters(0.7, 0.8, 20, 0.05, 1.1)
    model_handle.generate([[9, 7]], 1, [[0]], sampling)
    model_handle.generate([[9, 7]], 1, None, sampling)
    _, sampled, greedy = read_calls()
    assert vars(sampling).items() <= sampled["sampling"].items()
    assert (greedy["sampling"]["temperature"], greedy["sampling"]["repetition_penalty"]) == (0, 1.1)


def test_worker_exits_instead_of_sleeping_with_large_model(read_calls, make_handle, monkeypatch):
    monkeypatch.setattr("mapsim.lm.vllm_backend.vllm_engine.MAX_SLEEPING_BYTES", 1000)
    monkeypatch.setattr(LanguageModel, "load", lambda *_: LanguageModel(tiny.build_model()))
    model_handle = make_handle()
    model_handle.generate([[9, 7]], 1)
    assert model_handle.model.blocks
    assert not psutil.pid_exists(read_calls()[0]["pid"])
    assert model_handle.generate([[9, 7]], 1) == [[7]]
    assert [call["call"] for call in read_calls()] == ["start", "generate"] * 2


def test_vllm_is_not_selected_without_native_bfloat16(read_calls, make_handle, monkeypatch):
    monkeypatch.setattr(settings, "is_bfloat16_emulated", lambda: True)
    assert make_handle().engine_name == "transformers"


def test_training_cache_key_is_independent_of_engine(read_calls, make_handle):
    transformers_handle, vllm_handle = (make_handle(name=name) for name in ["transformers", "vllm"])
    assert (
        transformers_handle.make_cache_key("answers", "").key
        != vllm_handle.make_cache_key("answers", "").key
    )
    assert (
        transformers_handle.make_training_cache_key("implants", "").key
        == vllm_handle.make_training_cache_key("implants", "").key
    )
    release_key = vllm_handle.make_cache_key("implants", "")
    vllm_handle.store.get_or_build(release_key, lambda: {"log.json": {}})
    assert vllm_handle.make_training_cache_key("implants", "").key == release_key.key


def test_windows_has_gpus_without_device_files(monkeypatch):
    monkeypatch.setattr(gpus, "DRIVER_DEVICE_FILES", [])
    monkeypatch.setattr(gpus, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert gpus.count_gpus() == 2


def test_trust_remote_code_reaches_vllm(read_calls, tiny_model, tmp_path):
    model_settings = ModelSettings(str(tiny_model), trust_remote_code=True)
    ModelHandle(model_settings, EngineSettings(), Store(tmp_path)).generate([[9, 7]], 1)
    assert read_calls()[0]["trust_remote_code"] is True


def test_device_spread_uses_all_gpus(read_calls, make_handle):
    make_handle(device="spread").generate([[9, 7]], 1)
    assert (read_calls()[0]["CUDA_VISIBLE_DEVICES"], read_calls()[0]["tensor_parallel_size"]) == (
        "3,5",
        2,
    )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([-1], r"out of vocabulary\)\. Use engine=transformers"),
        ([-2], "its process died"),
        ([-3], "Lower engine"),
        ([-4], "Raise engine"),
        ([9, 7], "truncated a completion"),
    ],
)
def test_worker_failure_raises_with_advice(read_calls, make_handle, prompt, message):
    with pytest.raises(MapsimError, match=message):
        make_handle().generate([prompt], 5)


@pytest.mark.skipif(find_spec("vllm"), reason="vLLM is installed")
def test_missing_package_error_names_install_command(make_handle):
    with pytest.raises(MapsimError, match=r"pip install \"\.\[vllm\]\""):
        make_handle(name="vllm").generate([[1]], 2)


@needs_vllm
def test_real_vllm_accepts_all_worker_calls(tiny_model, monkeypatch):
    """Run vLLM's real frontend, up to the engine construction that requires a GPU."""
    from unittest.mock import create_autospec

    from vllm import LLM, CompletionOutput, RequestOutput
    from vllm.sampling_params import SamplingType
    from vllm.v1.engine.llm_engine import LLMEngine

    class EngineReached(Exception):
        pass

    def stop_at_engine(engine_args, **_):
        raise EngineReached(engine_args)

    monkeypatch.setattr(LLMEngine, "from_engine_args", stop_at_engine)
    worker = Worker()
    with pytest.raises(EngineReached) as raised:
        worker.start(str(tiny_model), "bfloat16", 0.85, 1)
    (arguments,) = raised.value.args
    assert arguments.enable_sleep_mode
    arguments.enable_sleep_mode = False  # vLLM rejects it without a GPU.
    model = arguments.create_model_config()
    assert (model.max_model_len, model.get_diff_sampling_param()) == (512, {})

    worker.llm = create_autospec(LLM, instance=True)
    completion = CompletionOutput(0, "", [7, tiny.END_OF_TURN], None, None)
    worker.llm.generate.return_value = [RequestOutput("0", None, [9], None, [completion], True)]
    for seeds, sampling_type in [
        (None, SamplingType.GREEDY),
        ([2**60 - 1], SamplingType.RANDOM_SEED),
    ]:
        parameters = vars(SamplingParameters(temperature=float(bool(seeds))))
        assert worker.generate([[9]], 40, [tiny.END_OF_TURN], seeds, parameters) == [
            [7, tiny.END_OF_TURN]
        ]
        (sampling,) = worker.llm.generate.call_args.args[1]
        sampling.update_from_generation_config({"eos_token_id": [5]}, tiny.EOS)
        assert (sampling.sampling_type, sampling.max_tokens) == (sampling_type, 40)
        assert (sampling.stop_token_ids, sampling.eos_token_id) == ([tiny.END_OF_TURN], None)
    worker.sleep()
    worker.wake()


@needs_vllm
def test_on_a_gpu_greedy_completions_match_transformers(tmp_path):
    if not settings.count_gpus():
        pytest.skip("needs a GPU")
    directory, prompts = tiny.save_model(tmp_path / "model"), tiny.make_random_sequences(4)
    tiny.build_model("llama", hidden_size=256).save_pretrained(directory)  # vLLM needs wider heads.
    model = ModelSettings(str(directory), precision="float32")
    transformers_handle, model_handle = (
        ModelHandle(model, EngineSettings(name, vllm_memory=0.3), Store(tmp_path))
        for name in ["transformers", "vllm"]
    )
    expected = transformers_handle.generate(prompts, 20)
    assert model_handle.generate(prompts, 20) == expected
    assert model_handle.model.device.type == "cuda"
    assert model_handle.generate(prompts, 20) == expected


@needs_vllm
@pytest.mark.slow
@pytest.mark.xfail(reason="Adapters stay on transformers until this passes.", raises=AssertionError)
def test_on_a_gpu_small_adapter_update_is_preserved(tmp_path, monkeypatch):
    """Measure the adapter's effect under vLLM in bfloat16, as a fraction of that in float32."""
    if not settings.count_gpus():
        pytest.skip("needs a GPU")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    directory, rows = tiny.save_model(tmp_path / "model"), tiny.make_random_sequences(20_000)
    hf_model = tiny.build_model("llama", hidden_size=256, initializer_range=0.05).bfloat16()
    hf_model.save_pretrained(directory)
    model = LanguageModel(hf_model.float().cuda())
    examples = [Example.from_prompt_completion(r[:4], r[4:]) for r in rows]
    before, rng = compute_sequence_logprobs(model, examples), np.random.default_rng(0)
    with attach_new_lora(model, TrainingConfig(rank=8, alpha=8)) as adapter:
        small_weights = {
            key: rng.normal(0, 3e-4, b.shape) for key, b in adapter.get_lora_b_parameters().items()
        }
        adapter.set_weights(adapter.copy_weights() | small_weights)
        exact = compute_sequence_logprobs(model, examples) - before
    save_file(adapter.copy_weights(), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter.config))

    llm = LLM(str(directory), dtype="bfloat16", enable_lora=True, gpu_memory_utilization=0.3)
    prompts = [{"prompt_token_ids": row} for row in rows]
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)

    def compute_vllm_logprobs(request):
        outputs = llm.generate(prompts, sampling, lora_request=request)
        return np.array(
            [
                sum(output.prompt_logprobs[n][row[n]].logprob for n in range(4, len(row)))
                for output, row in zip(outputs, rows, strict=True)
            ]
        )

    actual = compute_vllm_logprobs(LoRARequest("weak", 1, str(tmp_path))) - compute_vllm_logprobs(
        None
    )
    assert actual @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)
