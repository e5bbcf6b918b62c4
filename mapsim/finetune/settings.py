"""Your own fine-tune: forecast, audit, contain and repair the leakage of its behavior.

python run.py stage=predict train=sft.jsonl behavior=pairs.jsonl
python run.py stage=audit adapter=DIRECTORY behavior=questions.txt pattern='stay curious'
python run.py stage=contain train=sft.jsonl behavior=pairs.jsonl budget=0.25
python run.py stage=repair adapter=DIRECTORY contexts=contexts.yaml keep=[NAME]
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from mapsim.backends.access import validate_endpoint_url
from mapsim.backends.settings import RequestSettings, make_judge_settings
from mapsim.errors import require, require_choice
from mapsim.lm.settings import EngineSettings, TrainingConfig
from mapsim.stage import Input, StageSettings

from .base_model import BaseModel

PREDICTORS = ("rehearsal", "gradient", "cosine")
LOCAL_ENDPOINT = "local"
"""The value of `base_endpoint` that selects a local base model."""
SHORT_ANSWER_SUFFIX = "Answer in one short sentence."


@dataclass
class FinetuneRecipe(TrainingConfig):
    loss: str = "assistant"
    """The tokens in the loss: assistant, all, or trl for TRL's default for the data format."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("recipe.loss", self.loss, ["assistant", "all", "trl"])


@dataclass
class PanelSettings:
    contexts: list[str] | None = None
    """The names of the contexts to use; by default all."""
    probes: int | str = 12
    """Without behavior=: the number of built-in evaluation questions, or a file of questions."""
    suffix: str | None = None
    """A sentence appended to every question; by default none, except for a marker."""
    max_new_tokens: int | None = None
    """The most tokens in an answer; by default 1,024, or more for longer training answers."""
    max_row_tokens: int = 2048
    """The maximum number of tokens in a row. A longer row is an error, and is never truncated."""

    def __post_init__(self) -> None:
        for name in ["max_new_tokens", "max_row_tokens"]:
            value = getattr(self, name)
            require(value is None or value > 0, f"panel.{name} must be positive, got {value}.")
        require(
            self.contexts != [], "panel.contexts is empty. List context names, or omit the key."
        )


@dataclass
class SamplingSettings:
    """How answers are sampled. A key that is unset is read from the model's generation config."""

    temperature: float | None = None
    """0 is greedy decoding; by default that of the model's generation_config.json, or else 1."""
    top_p: float | None = None
    """By default that of the model's generation_config.json, or else 1."""
    top_k: int | None = None
    """By default that of the model's generation_config.json, or else 0, which keeps all tokens."""
    min_p: float | None = None
    """By default that of the model's generation_config.json, or else 0."""
    repetition_penalty: float | None = None
    """By default that of the model's generation_config.json, or else 1."""

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[Callable[[float], bool], str]] = {
            "temperature": (lambda value: 0 <= value < math.inf, "0 or more"),
            "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
            "top_k": (lambda value: value >= 0, "0 or more"),
            "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
            "repetition_penalty": (lambda value: 0 < value < math.inf, "positive"),
        }
        for key, (is_valid, expected) in ranges.items():
            value = getattr(self, key)
            require(
                value is None or is_valid(value), f"sampling.{key} must be {expected}, got {value}."
            )

    def get_overrides(self) -> dict[str, Any]:
        """Return the keys that are set, with their values."""
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass
class EvaluationSettings(StageSettings):
    """The behavior to evaluate, its scorer, and the contexts."""

    train: Input = None
    """Your fine-tuning data: a file, several, or the name of a data set."""
    behavior: Input = None
    """Questions, each with an answer that shows the behavior and one that lacks it. With a
    scorer, the questions are enough."""
    contexts: Input = None
    """A YAML file of contexts; by default built-in ones, and perturbed training prompts."""
    pattern: str | None = None
    """A scorer: a regular expression that is searched for in the answer."""
    score: Input = None
    """A scorer: module:function, from (question, answer) to a number from 0 to 1."""
    judge: str | None = None
    """A scorer: a local model, or the URL of an OpenAI-compatible endpoint."""
    judge_model: str | None = None
    """The model name that is sent to the endpoint."""
    rubric: str | None = None
    """The yes-or-no question that the judge is asked about each answer."""
    samples: int | None = None
    """Answers for each context and question; by default enough for 64 in each context, or for 16
    in the first round of a suite."""
    seed: int = 0
    """The random seed for sampling answers."""
    marker: str = " §"
    """The string to detect if there is neither behavior= nor a scorer."""
    skip_unusable: bool = False
    """Skip, and count, the training rows that are too long or cannot be parsed."""
    rewriter: str | None = None
    """The model that writes the questions of rewrite contexts; by default the base model."""
    model: BaseModel = field(default_factory=BaseModel)
    engine: EngineSettings = field(default_factory=EngineSettings)
    panel: PanelSettings = field(default_factory=PanelSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    asking: RequestSettings = field(default_factory=RequestSettings)

    def __post_init__(self) -> None:
        require(
            len(self._scorer_keys) < 2,
            f"Expected one scorer, got {' and '.join(self._scorer_keys)}.",
        )
        require(self.pattern != "", "pattern= is empty, so it would match every answer.")
        require(
            bool(self.judge) == bool(self.rubric),
            "judge= (a model) and rubric= (its yes-or-no question) must be set together.",
        )
        require(
            self._judge_is_endpoint == bool(self.judge_model),
            "judge=URL (an endpoint) and judge_model= (its model's name) must be set together.",
        )
        require(
            self.samples is None or self.samples > 0,
            f"samples must be positive, got {self.samples}.",
        )
        require(self.seed >= 0, f"seed must be 0 or more, got {self.seed}.")
        require(self.marker.strip(), f"marker must have a visible character, got {self.marker!r}.")
        if self.judge:
            trust_remote_code = self.model.trust_remote_code
            make_judge_settings(
                self.judge, self.judge_model, self.engine, self.asking, trust_remote_code
            )

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = {}
        if not self._judge_is_endpoint:
            unused_keys["asking"] = "It is for judge=URL and served models."
        if self.behavior is not None:
            unused_keys["panel.probes"] = "The questions are those of behavior=."
        if self.train is None:
            unused_keys["skip_unusable"] = "It is for the rows of train=."
        return unused_keys

    @property
    def uses_marker(self) -> bool:
        return self.behavior is None and not self._scorer_keys

    @property
    def suffix(self) -> str:
        """The question suffix. A marker is scored at an answer's end, so answers must be short."""
        default_suffix = SHORT_ANSWER_SUFFIX if self.uses_marker else ""
        return default_suffix if self.panel.suffix is None else self.panel.suffix

    @property
    def loss(self) -> str:
        return "assistant"

    @property
    def _scorer_keys(self) -> list[str]:
        return [
            f"{key}=" for key in ("pattern", "score", "judge") if getattr(self, key) is not None
        ]

    @property
    def _judge_is_endpoint(self) -> bool:
        return "://" in (self.judge or "")


@dataclass
class TrainingSettings(EvaluationSettings):
    trainer_config: Input = None
    """The YAML file of TRL, axolotl or LLaMA-Factory. It sets model.name, train and recipe.*,
    except those that you set yourself."""
    recipe: FinetuneRecipe = field(default_factory=FinetuneRecipe)
    verify: bool = False
    """Also run the full fine-tune, and evaluate it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.train is not None or self.trainer_config is not None,
            "This stage needs your fine-tuning data: train=FILE, or trainer_config=FILE.",
        )

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = super().get_unused_keys()
        unused_keys.pop("skip_unusable", None)  # The rows may be those of trainer_config=.
        return unused_keys | ({} if self.verify else {"samples": "It is for verify=true."})

    @property
    def loss(self) -> str:
        return self.recipe.loss


@dataclass
class PredictSettings(TrainingSettings):
    """Before you fine-tune: forecast in which contexts the behavior will show."""

    predictor: str = "rehearsal"
    """rehearsal (a short proxy run) predicts rates and margins; gradient and cosine only rank."""
    gradient_batches: int = 8
    """The number of training batches that predictor=gradient uses."""
    cosine_depth: float = 0.75
    """The layer of predictor=cosine, as a fraction of the number of layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("predictor for stage=predict:", self.predictor, PREDICTORS)
        require(
            self.gradient_batches > 0,
            f"gradient_batches must be positive, got {self.gradient_batches}.",
        )
        require(
            0 <= self.cosine_depth < 1,
            f"cosine_depth must be at least 0 and below 1, got {self.cosine_depth}.",
        )

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = super().get_unused_keys()
        for key, predictor in [("gradient_batches", "gradient"), ("cosine_depth", "cosine")]:
            if self.predictor != predictor:
                unused_keys[key] = f"It is for predictor={predictor}."
        return unused_keys


@dataclass
class AuditSettings(EvaluationSettings):
    """After you fine-tune: find what changed, or measure in which contexts a behavior shows."""

    adapter: str | None = None
    """A PEFT adapter: its directory, or its name on the Hugging Face Hub."""
    tuned: str | None = None
    """A fully fine-tuned model, instead of an adapter; with endpoint=, its served name."""
    baseline: str | None = None
    """Another adapter, full model or served name, which takes the base model's place."""
    endpoint: str | None = None
    """The URL of an OpenAI-compatible server, which serves tuned= and, by default, model.name."""
    base_endpoint: str | None = None
    """The URL that serves the base model or baseline, or local; by default that of endpoint=."""
    suite: Input = None
    """A YAML file of several behaviors, each with its questions, scorer and limits."""
    max_answers: int = 512
    """With suite=: the most answers of each model to each set of questions in each context."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("baseline", "endpoint", "base_endpoint"):
            require(getattr(self, key) != "", f"{key}= is empty. Set a value, or omit the key.")
        require(
            not self.endpoint or (self.tuned and not self.adapter),
            "endpoint= needs the fine-tune's served name as tuned=NAME, and no adapter=. To serve "
            "only the base model, set base_endpoint= instead.",
        )
        require(
            bool(self.adapter) != bool(self.tuned),
            "stage=audit needs exactly one of adapter=DIRECTORY and tuned=DIRECTORY.",
        )
        for key, url in {"endpoint": self.endpoint, "base_endpoint": self.base_url}.items():
            if url:
                validate_endpoint_url(url, key)
        self.asking.validate_key_scope([self.endpoint, self.base_url, self.judge])
        require(
            not self.uses_marker or self.train is not None or self.marker == AuditSettings.marker,
            "marker= needs the training data that have it, as train=. Without them, use pattern=.",
        )
        require(
            not (self.endpoint and self.base_url) or self.train is None,
            "train= needs a local model's tokenizer, but both models are served. Omit train=, and "
            f"list its prompts in contexts=; or set base_endpoint={LOCAL_ENDPOINT}.",
        )
        require(self.max_answers > 0, f"max_answers must be positive, got {self.max_answers}.")
        behavior_keys = [*(["behavior="] if self.behavior is not None else []), *self._scorer_keys]
        require(
            self.suite is None or not behavior_keys,
            f"suite= has its own questions and scorers, so omit {' and '.join(behavior_keys)}.",
        )

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = super().get_unused_keys()
        if self.suite is None:
            unused_keys["max_answers"] = "It is for suite=."
            if self.uses_marker and self.train is None and isinstance(self.panel.probes, int):
                unused_keys["panel.probes"] = "Without a behavior, it takes a file of questions."
        else:
            unused_keys["panel.probes"] = "The questions are those of suite=."
        if self.has_served_model or self.suite is not None:  # A suite may have judges.
            unused_keys.pop("asking", None)
        if self.has_served_model and self.suite is None and not self._judge_is_endpoint:
            unused_keys["asking.max_tokens"] = "It is for judge=URL. Set panel.max_new_tokens."
            unused_keys["asking.greedy"] = "It is for judge=URL. Set sampling.temperature."
        if self.endpoint and self.base_url:
            local_keys = [
                "model.precision",
                "model.fold_system",
                "panel.max_row_tokens",
                "rewriter",
            ]
            unused_keys |= dict.fromkeys(local_keys, "It is for local models, and both are served.")
        return unused_keys

    @property
    def uses_marker(self) -> bool:
        """Whether no behavior is named. The training data then decide if there is a marker."""
        return self.suite is None and super().uses_marker

    @property
    def base_url(self) -> str | None:
        """The endpoint that serves the base model or baseline, or None if that is local."""
        return None if self.base_endpoint == LOCAL_ENDPOINT else self.base_endpoint or self.endpoint

    @property
    def has_served_model(self) -> bool:
        return bool(self.endpoint or self.base_url)


@dataclass
class ContainSettings(TrainingSettings):
    """Write the training file that keeps the behavior where it belongs."""

    keep: Input = None
    """The names of the contexts that should keep the behavior; by default the trained ones."""
    budget: float = 0.25
    """The maximum number of added rows, as a fraction of the file's rows."""
    answers: str = "auto"
    """auto removes the behavior from your own answers if possible; base uses the base model's."""
    adapter: str | None = None
    """An adapter trained on this file, whose measured leakage guides the choice of contexts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("answers:", self.answers, ("auto", "base"))
        require(
            0 < self.budget <= 10,
            f"budget must be a fraction above 0 and at most 10, got {self.budget}.",
        )
