"""Determine whether a fine-tune's tokenizer and chat template differ from its base model's."""

from collections.abc import Callable
from pathlib import Path

from mapsim.store import CacheKey, Store, compute_digest
from mapsim.store.fingerprint import fingerprint_files

from .checkpoint import Checkpoint, TokenizerSource, list_tokenizer_files


def find_adapter_tokenizer(
    directory: Path, name: str, base: Checkpoint, store: Store
) -> TokenizerSource | None:
    """Return the tokenizer saved with an adapter, or None if it is absent or equals the base's.

    Args:
        directory: The adapter's local directory.
        name: The adapter's name in reports.
        base: Supplies the vocabulary or chat template if the directory has only the other.
        store: Caches the comparison, so that a job without work does not import transformers.
    """
    files = list_tokenizer_files(directory)
    if not files:
        return None
    file_hash = fingerprint_files(files, store, "Fingerprint of the adapter's tokenizer")
    adapter = Checkpoint(str(directory), "main", file_hash, base.trust_remote_code)
    source = TokenizerSource(name, "main", file_hash, base=base, finetune=adapter)

    def compare_tokenizers() -> bool:
        from .pretrained import load_tokenizer
        from .tokenizer_loading import describe_tokenizer, load_chat_tokenizer

        tuned, original = (load_chat_tokenizer(c, load_tokenizer) for c in (source, base))
        return describe_tokenizer(tuned) == describe_tokenizer(original)

    is_equal = _fetch_flag(store, "is_equal", compare_tokenizers, base, tokenizer=file_hash)
    return None if is_equal else source


def find_fallback_template(
    base: Checkpoint, finetune: Checkpoint, store: Store
) -> TokenizerSource | None:
    """Return the fine-tune's chat template for a base model that has none; otherwise None.

    The base model keeps its vocabulary, since it has no embeddings for added tokens.
    """

    def check_template() -> bool:
        from .pretrained import load_tokenizer
        from .tokenizer_loading import load_chat_tokenizer

        return bool(load_chat_tokenizer(base, load_tokenizer).chat_template)

    has_template = _fetch_flag(store, "has_template", check_template, base)
    return None if has_template else borrow_template(base, finetune)


def borrow_template(base: Checkpoint, finetune: Checkpoint) -> TokenizerSource:
    """Return the base model's tokenizer with the fine-tune's chat template."""
    key = compute_digest(["template", finetune.fingerprint])
    return TokenizerSource(
        finetune.name, finetune.revision, key, base=base, finetune=finetune, is_template_only=True
    )


def _fetch_flag(
    store: Store, name: str, compute: Callable[[], bool], base: Checkpoint, **inputs: str
) -> bool:
    inputs |= {"model": base.fingerprint, "check": name}
    key = CacheKey("tokenizer_check", "Tokenizer of the fine-tune", inputs)
    return bool(store.get_or_build(key, lambda: {"flag.json": compute()}).read_json("flag"))
