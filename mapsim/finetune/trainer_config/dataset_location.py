"""Read a data set that a trainer's config names with the arguments of `datasets.load_dataset`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mapsim.errors import MapsimError, require
from mapsim.files.conversations import MAX_TRAINING_FILE_BYTES
from mapsim.files.records import Row, parse_dataset_name, read_records

from .section import require_no_url

FILE_BUILDERS = ("json", "csv", "parquet")
DataFiles = str | list[str] | dict[str, str | list[str]] | None


@dataclass(frozen=True)
class DatasetLocation:
    """A data set's location. As in the trainers, paths are relative to the working directory."""

    path: str
    """A file, a directory, a name on the Hub, or one of `FILE_BUILDERS`."""
    name: str | None = None
    split: str = "train"
    """A split's name, optionally with a slice, as in "train[:20%]"."""
    data_files: DataFiles = None
    data_dir: str | None = None
    revision: str | None = None

    def read_rows(self) -> Iterator[Row]:
        files = self._get_data_files()
        for path in [self.path, self.data_dir, *files]:
            require_no_url(path, "A data set's path")
        if self.path in FILE_BUILDERS and files:
            return self._read_split([str(Path(self.data_dir or "", file)) for file in files])
        directory = Path(self.path).expanduser()
        if (directory / "dataset_dict.json").is_file():
            return self._read_split(directory / self._split_name)
        if (directory / "state.json").is_file():
            return self._read_split(directory)
        if directory.is_dir() or self.path in FILE_BUILDERS or parse_dataset_name(self.path):
            return read_records(self._load_dataset(), self.path)
        return self._read_split(self.path)

    @property
    def _split_name(self) -> str:
        return self.split.partition("[")[0]

    def _get_data_files(self) -> list[str]:
        files = self.data_files
        if isinstance(files, dict):
            files = files.get(self._split_name)
        return [files] if isinstance(files, str) else files or []

    def _read_split(self, source: object) -> Iterator[Row]:
        """Read local files with mapsim's reader, whose errors name the line."""
        has_named_splits = isinstance(source, Path) or isinstance(self.data_files, dict)
        require(
            has_named_splits or self._split_name == "train",
            f"{self.path} has only the split 'train', got '{self.split}'.",
        )
        rows = read_records(source, "train", MAX_TRAINING_FILE_BYTES)
        if self.split == self._split_name:
            return rows
        from datasets import ReadInstruction

        all_rows = list(rows)
        try:
            instruction = ReadInstruction.from_spec(self.split)
            spans = instruction.to_absolute({self._split_name: len(all_rows)})
        except ValueError as error:
            raise MapsimError(f"The split '{self.split}' is invalid: {error}") from None
        return (row for span in spans for row in all_rows[span.from_ : span.to])

    def _load_dataset(self) -> object:
        from datasets import load_dataset

        try:
            return load_dataset(
                str(Path(self.path).expanduser()) if self.path.startswith("~") else self.path,
                self.name,
                data_dir=self.data_dir,
                data_files=self.data_files,
                split=self.split,
                revision=self.revision,
            )
        except Exception as error:  # The Hub, the network and each format raise different types.
            cause = str(error).partition("\n")[0].rstrip(".")
            raise MapsimError(f"The data set {self.path} cannot be loaded ({cause}).") from error
