"""Resolve a model name to a commit or a content hash, and download its files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from mapsim.errors import MapsimError
from mapsim.lm.settings import ModelSource
from mapsim.store import Store
from mapsim.store.fingerprint import fingerprint_files

from .load_diagnostics import diagnose_corrupt_file, diagnose_missing_files, format_gated_error

MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".jinja", ".model", ".txt"}
REMOTE_CODE_SUFFIXES = {".py", ".tiktoken"}
"""Remote code, and the vocabulary format that such code often reads."""
LOADED_FILE_PATTERN = re.compile(
    r"config|token|vocab|merges|template|index|tekken|params|normaliz|^dict\."
)
"""Matches the name of every .json and .txt file that transformers reads for a text model."""
TRAINER_STATE_PATTERN = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state).*\.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
VOCABULARY_PATTERNS = (
    *("tokenizer.json", "tokenizer.model*", "vocab.*", "tekken.json"),
    *("spiece.model", "sentencepiece*.model", "*.tiktoken"),
)
TOKENIZER_PATTERNS = (
    *VOCABULARY_PATTERNS,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "tokenization*.py"),
)
CONNECTION_ERROR_NAMES = ("RemoteProtocolError", "ReadError", "ReadTimeout")
"""Matched by class name, since releases of huggingface_hub use different HTTP packages."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's location, and a fingerprint of its weights, tokenizer and chat template."""

    name: str
    revision: str
    fingerprint: str
    """`name@commit` for a hub model; for a directory, a path-independent hash of its files."""
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenizerSource(Checkpoint):
    """A fine-tune's tokenizer files, completed by its base model's. `name` is for reports."""

    base: Checkpoint
    finetune: Checkpoint
    is_template_only: bool = False
    """Whether only the chat template is the fine-tune's, and the tokenizer is the base model's."""


def resolve_checkpoint(model: ModelSource, store: Store) -> Checkpoint:
    """Resolve `model` without loading it. For a hub model, only config.json is downloaded.

    Args:
        model: A hub name with its revision, or a local directory.
        store: Caches the hash of a local directory.
    """
    path, trust_remote_code = Path(model.name).expanduser(), model.trust_remote_code
    if path.is_dir():
        content_hash = _fingerprint_directory(path, trust_remote_code, store)
        return Checkpoint(str(path), model.revision, content_hash, trust_remote_code)
    if path.is_file():
        problem = (
            diagnose_missing_files(model.name, [path.name]) if path.suffix == ".gguf" else None
        )
        raise MapsimError(problem or f"The model '{model.name}' is a file, expected a directory.")
    config_path = _download_config(model)
    commit = config_path.parent.name
    # Remote code may compute different outputs than transformers' class of the same name.
    suffix = "+code" if trust_remote_code and b'"auto_map"' in config_path.read_bytes() else ""
    # Release 0.3.0 applied an adapter that was saved beside the weights, under the plain key.
    suffix += "+unadapted" if config_path.with_name("adapter_config.json").is_file() else ""
    return Checkpoint(model.name, commit, f"{model.name}@{commit}{suffix}", trust_remote_code)


def download_checkpoint(checkpoint: Checkpoint) -> Path:
    """Return the validated local directory of a model, downloading its files if necessary."""
    is_local = Path(checkpoint.name).is_dir()
    directory = Path(checkpoint.name) if is_local else _download_snapshot(checkpoint)
    if problem := _diagnose_directory(checkpoint.name, directory):
        raise MapsimError(diagnose_checkpoint(checkpoint) or problem)
    return directory


def find_local_files(checkpoint: Checkpoint, names: Sequence[str]) -> list[Path]:
    """Return the paths of `names` in the model's directory or the hub cache. Downloads nothing."""
    if (directory := Path(checkpoint.name)).is_dir():
        return [directory / name for name in names if (directory / name).is_file()]
    from huggingface_hub import try_to_load_from_cache

    cached_paths = (
        try_to_load_from_cache(checkpoint.name, name, revision=checkpoint.revision)
        for name in names
    )
    return [Path(path) for path in cached_paths if isinstance(path, str)]


def list_tokenizer_files(
    directory: Path, patterns: Sequence[str] = TOKENIZER_PATTERNS
) -> list[Path]:
    """Return the sorted paths of the files in `directory` that match any of `patterns`."""
    return sorted({path for p in patterns for path in directory.glob(p) if path.is_file()})


def has_adapter_config(checkpoint: Checkpoint) -> bool:
    """Return whether the model's directory or repository also holds a PEFT adapter."""
    if (directory := Path(checkpoint.name)).is_dir():
        return (directory / ADAPTER_CONFIG).is_file()
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    name, revision = checkpoint.name, checkpoint.revision
    if (cached := try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision)) is not None:
        return isinstance(cached, str)  # Otherwise the cache has recorded a 404.
    try:
        hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
    except errors.EntryNotFoundError, errors.HfHubHTTPError:
        return False  # If the hub is unavailable, downloading the weights reports it.
    return True


def is_bitsandbytes(checkpoint: Checkpoint) -> bool:
    """Return whether config.json declares bitsandbytes weights, without importing transformers."""
    paths = find_local_files(checkpoint, ["config.json"])
    return any(re.search(rb'"load_in_[48]bit"\s*:\s*true', path.read_bytes()) for path in paths)


def diagnose_checkpoint(checkpoint: Checkpoint) -> str | None:
    """Return an error message if the model's files explain a load failure; otherwise None."""
    from huggingface_hub import try_to_load_from_cache

    name, revision = checkpoint.name, checkpoint.revision
    if (directory := Path(name)).is_dir():
        return _diagnose_directory(name, directory)
    config_path = try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config_path, str):
        advice = f"Run `hf download {name} --revision {revision} --force-download`."
        if problem := diagnose_corrupt_file(Path(config_path).parent, advice):
            return problem
    return _diagnose_repository(name, revision)


def diagnose_hub_error(name: str, error: BaseException | None) -> str | None:
    """Return an error message if `error` or one of its causes is a transient hub failure."""
    from huggingface_hub import errors

    advice = "Run the same command again; completed downloads are cached."
    while error is not None:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return (
                f"The Hugging Face hub rate-limited the request for '{name}' (429). "
                f"Wait a few minutes, or raise the limit with `hf auth login`. {advice}"
            )
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"The Hugging Face hub failed while serving '{name}' ({status}). {advice}"
        if type(error).__name__ in CONNECTION_ERROR_NAMES:
            return f"The download of '{name}' from the Hugging Face hub was interrupted. {advice}"
        error = error.__cause__
    return None


def _get_file_suffixes(trust_remote_code: bool) -> set[str]:
    return MODEL_SUFFIXES | REMOTE_CODE_SUFFIXES if trust_remote_code else MODEL_SUFFIXES


def _download_snapshot(checkpoint: Checkpoint) -> Path:
    """Download the repository's top-level files; .bin files only if it has no safetensors."""
    from huggingface_hub import errors, snapshot_download

    def download_files(suffixes: set[str]) -> Path:
        directory = snapshot_download(
            checkpoint.name,
            revision=checkpoint.revision,
            allow_patterns=[f"*{suffix}" for suffix in suffixes],
            ignore_patterns=["*/*", "consolidated*"],  # The same weights in other formats.
        )
        return Path(str(directory))

    all_suffixes = _get_file_suffixes(checkpoint.trust_remote_code)
    try:
        directory = download_files(all_suffixes - {".bin"})
        return directory if any(directory.glob("*.safetensors")) else download_files(all_suffixes)
    except errors.GatedRepoError as error:
        raise MapsimError(format_gated_error(checkpoint.name)) from error
    except Exception as error:  # Each HTTP backend of the hub raises different exception types.
        raise MapsimError(
            diagnose_hub_error(checkpoint.name, error)
            or f"Could not download the model '{checkpoint.name}' ({error}). Run stage=fetch on a "
            "machine that has network access and the same HF_HOME."
        ) from error


def _fingerprint_directory(directory: Path, trust_remote_code: bool, store: Store) -> str:
    """Return a hash of the files that determine the weights, tokenizer and chat template."""
    if not (directory / "config.json").is_file():
        raise MapsimError(_diagnose_directory(str(directory), directory))
    suffixes = _get_file_suffixes(trust_remote_code)
    files = sorted(path.absolute() for path in directory.iterdir() if path.suffix in suffixes)
    files = [path for path in files if path.name not in ADAPTER_FILES]  # They are never loaded.
    if broken_links := [path for path in files if not path.exists()]:
        raise MapsimError(f"{broken_links[0]} is a broken symlink. Copy the model with `cp -rL`.")
    # Remote code may read any file, so none is ignored.
    has_remote_code = trust_remote_code and any(path.suffix == ".py" for path in files)
    is_ignored = None if has_remote_code else _is_unused_file
    return fingerprint_files(files, store, "Fingerprint of the model directory", is_ignored)


def _is_unused_file(name: str) -> bool:
    """Return whether transformers ignores the file, as it does notes, logs and trainer state."""
    if name.endswith((".json", ".txt")):
        return not LOADED_FILE_PATTERN.search(name)
    return bool(TRAINER_STATE_PATTERN.fullmatch(name))


def _diagnose_directory(name: str, directory: Path) -> str | None:
    # A trainer's output directory and the hub cache have config.json in a subdirectory.
    patterns = ("*", "*/config.json", "*/*/config.json")
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    files = [str(path.relative_to(directory)) for path in paths]
    return diagnose_missing_files(name, files) or diagnose_corrupt_file(directory)


def _diagnose_repository(name: str, revision: str) -> str | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, list_repo_files

    try:
        if problem := diagnose_missing_files(name, list_repo_files(name, revision=revision)):
            return problem
        # For a gated repository, transformers reports the weights as missing.
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
    except errors.GatedRepoError:
        return format_gated_error(name)
    except Exception as error:  # When offline, this returns None and the original error is shown.
        return diagnose_hub_error(name, error)
    return None


def _download_config(model: ModelSource) -> Path:
    """Return the cached path of config.json, whose parent directory is named after the commit.

    The hub is contacted only on a cache miss, so a branch stays at its first downloaded commit.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        config_path = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
        if not isinstance(config_path, str):
            config_path = hf_hub_download(model.name, "config.json", revision=model.revision)
    except errors.GatedRepoError as error:
        raise MapsimError(format_gated_error(model.name)) from error
    except errors.RevisionNotFoundError as error:
        raise MapsimError(
            f"The model '{model.name}' has no revision '{model.revision}'. "
            "Set model.revision to one of its branches, tags or commits."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        problem = _diagnose_repository(model.name, model.revision)
        raise MapsimError(problem or diagnose_missing_files(model.name, [])) from error
    except Exception as error:  # Each HTTP backend of the hub raises different exception types.
        raise MapsimError(
            diagnose_hub_error(model.name, error)
            or f"Unknown model '{model.name}' (revision {model.revision}): it is not a directory, "
            f"and the Hugging Face hub did not provide it ({type(error).__name__}). Check the name "
            "and the network; a private model needs `hf auth login`."
        ) from error
    return Path(config_path)
