"""A lazily loaded masked language model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

from mapsim.errors import MapsimError, require
from mapsim.lm.loading.checkpoint import resolve_checkpoint
from mapsim.store import CacheKey, Store, compute_digest

from .settings import DeviceSettings, MaskedModelSettings

if TYPE_CHECKING:
    from mapsim.lm.inference.masked_model import MaskedModel

# Many tokenizers split a word differently at the start of a text, so words follow this prefix.
DUMMY_PREFIX = "It is"


@dataclass(frozen=True)
class Lexicon:
    """Token ids of sentence fragments, so that millions of sentences need no tokenizer call."""

    prefix_ids: list[int]
    """The leading special tokens, followed by the words that start every sentence."""
    suffix_ids: list[int]
    """The trailing special tokens."""
    mask_token_id: int
    ids_by_text: dict[str, list[int]]
    """By text, including any leading space. Empty if it has an unknown or special token."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(values["opening"], values["closing"], values["mask"], values["pieces"])

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of lexicon.json, whose keys are a stored format."""
        return {
            "opening": self.prefix_ids,
            "closing": self.suffix_ids,
            "mask": self.mask_token_id,
            "pieces": self.ids_by_text,
        }


class MaskedHandle:
    """Makes a masked model's cache keys, and loads its tokenizer and weights on first use."""

    def __init__(self, settings: MaskedModelSettings, engine: DeviceSettings, store: Store) -> None:
        self.settings, self.engine, self.store = settings, engine, store
        self.device = engine.find_device()
        self.precision = settings.resolve_precision(self.device)
        self.checkpoint = resolve_checkpoint(settings, store)

    def make_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        """Return the cache key of a result that depends on the model and on `inputs`."""
        return CacheKey(kind, label, {"model": self.checkpoint.fingerprint, **inputs})

    def load_lexicon(self, prefix: str, texts: Sequence[str]) -> Lexicon:
        """Return the cached token ids of `texts`, and of the `prefix` that starts each sentence."""
        key = self.make_cache_key(
            "lexicon", "Word pieces", opening=prefix, texts=compute_digest(list(texts))
        )
        entry = self.store.get_or_build(
            key, lambda: {"lexicon.json": make_lexicon(self.tokenizer, prefix, texts).to_dict()}
        )
        return Lexicon.from_dict(entry.read_json("lexicon"))

    @cached_property
    def tokenizer(self) -> Any:
        from mapsim.lm.loading.pretrained import load_tokenizer

        tokenizer = load_tokenizer(self.checkpoint)
        require(
            tokenizer.mask_token_id is not None,
            f"The model '{self.settings.name}' has no mask token. Choose a masked language model, "
            f"such as {MaskedModelSettings.name}.",
        )
        return tokenizer

    @cached_property
    def model(self) -> MaskedModel:
        if self.device == "none":
            raise MapsimError(
                "This job has no GPU (engine.device=none), and the store lacks some of its work "
                f"in {self.precision} precision. engine.device=cuda builds it."
            )
        from mapsim.lm.inference.masked_model import MaskedModel
        from mapsim.lm.loading.pretrained import load_hf_model

        hf_model = load_hf_model(self.checkpoint, self.device, "float32", is_masked=True)
        versions = {name: version(name) for name in ["torch", "transformers"]}
        self.store.provenance.update(versions, device=self.device)
        return MaskedModel(hf_model, self.engine.batch_tokens)


def make_lexicon(tokenizer: Any, prefix: str, texts: Sequence[str]) -> Lexicon:
    encoding = tokenizer(prefix, return_special_tokens_mask=True)
    special_mask, frame_ids = encoding["special_tokens_mask"], encoding["input_ids"]
    prefix_end = max(index for index, is_special in enumerate(special_mask) if not is_special) + 1
    dummy_ids, *prefixed_ids = tokenizer(
        [DUMMY_PREFIX, *(DUMMY_PREFIX + text for text in texts)], add_special_tokens=False
    )["input_ids"]
    special_ids = set(tokenizer.all_special_ids)
    ids_by_text: dict[str, list[int]] = {
        text: ids if special_ids.isdisjoint(ids) else []
        for text, ids in zip(texts, (ids[len(dummy_ids) :] for ids in prefixed_ids), strict=True)
    }
    return Lexicon(
        frame_ids[:prefix_end], frame_ids[prefix_end:], tokenizer.mask_token_id, ids_by_text
    )
