"""Diagnose a load failure from the model's files, which is more specific than library errors."""

import json
import re
import zipfile
from collections.abc import Collection
from pathlib import Path

LFS_POINTER_PREFIX = b"version https://git-lfs"
WEIGHT_FILE_PATTERN = re.compile(r"(?!adapter_).*\.safetensors|pytorch_model.*\.bin")
JSON_FILE_PATTERN = re.compile(r"(config|tokenizer|tokenizer_config|vocab|.*\.index)\.json")
REDOWNLOAD_ADVICE = "Copy or download the model again."


def format_gated_error(name: str) -> str:
    return (
        f"The model '{name}' is gated. Accept its terms at https://huggingface.co/{name}, "
        "then run `hf auth login`."
    )


def diagnose_missing_files(name: str, files: Collection[str]) -> str | None:
    """Return an error message if `files` lack config.json or weights; otherwise None.

    Args:
        name: The model's name in the message.
        files: The paths in the model's directory or repository, relative to its root.
    """
    paths = sorted(map(Path, files))
    has_weights = any(
        len(path.parts) == 1 and WEIGHT_FILE_PATTERN.fullmatch(path.name) for path in paths
    )
    if not has_weights and any(path.suffix == ".gguf" for path in paths):
        return (
            f"The model '{name}' is in GGUF, which mapsim cannot run. Set model.name to the "
            "original that it was converted from, which has safetensors files."
        )
    if not has_weights and "adapter_config.json" in files:
        return (
            f"The model '{name}' is only an adapter. Set model.name to the base model that its "
            "adapter_config.json names, or merge the two (PEFT's merge_and_unload, then "
            "save_pretrained, also of the tokenizer) and pass that directory."
        )
    if "config.json" not in files:
        subdirectories = [path.parent for path in paths if path.name == "config.json"]
        advice = (
            f"Pass the directory {name}/{subdirectories[-1]}."
            if subdirectories
            else "Expected a model saved by transformers."
        )
        return f"The model '{name}' has no config.json. {advice}"
    if not has_weights:
        return f"The model '{name}' has no weights, such as model.safetensors. {REDOWNLOAD_ADVICE}"
    return None


def diagnose_corrupt_file(directory: Path, advice: str = REDOWNLOAD_ADVICE) -> str | None:
    """Return an error message for the first corrupt weight or JSON file; otherwise None.

    Args:
        directory: The model's local directory.
        advice: The sentence that tells the user how to replace the file.
    """
    for path in sorted(directory.iterdir()):
        is_model_file = WEIGHT_FILE_PATTERN.fullmatch(path.name) or JSON_FILE_PATTERN.fullmatch(
            path.name
        )
        if is_model_file and (problem := _describe_corruption(path, advice)):
            return f"{path} {problem}"
    return None


def _describe_corruption(path: Path, advice: str) -> str | None:
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            header = file.read(len(LFS_POINTER_PREFIX))
        if header == LFS_POINTER_PREFIX:
            return "is only a Git LFS pointer. Run `git lfs pull` in that directory."
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif not header.startswith(b"\x80"):  # Before 2020, torch saved a pickle and not a zip.
            zipfile.ZipFile(path).close()
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile) as error:
        return f"is truncated or corrupt ({error}). {advice}"
    return None
