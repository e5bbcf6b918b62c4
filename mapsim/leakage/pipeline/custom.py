"""A user's own predictor: a function named by its import path, such as `my_module:my_function`."""

import pkgutil
import re
from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np
import pandas as pd

from mapsim.errors import MapsimError, require, require_choice
from mapsim.lm.handle import ModelHandle
from mapsim.panel.completions import Completion
from mapsim.panel.contexts import Context
from mapsim.store.dry_store import DryRunStore

from .answers import generate_answers
from .captures import capture_hidden_states
from .study import Study

IMPORT_PATH = re.compile(r"(?P<module>\w+(\.\w+)*)[:.](?P<function>\w+)")


class PredictorInputs:
    """The inputs of a custom predictor: the prompts and the base model, but no implant or grid.

    Each method builds what the store lacks.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self.sources: list[str] = study.panel.sources
        self.targets: list[str] = study.panel.targets
        self.contexts: Mapping[str, Context] = study.panel.contexts
        self.lm: ModelHandle = study.lm

    def prompts(self, questions: str = "bank") -> dict[str, list[list[int]]]:
        """Return each context's prompt token ids for `bank`, `probes` or `training`."""
        require_choice("question set", questions, self._study.panel.questions)
        return {name: self._study.prompts[questions, name].ids for name in self.targets}

    def answers(self, questions: str = "bank") -> dict[str, list[Completion]]:
        """Return each context's greedy answers from the base model."""
        return generate_answers(self._study, questions, list(self.prompts(questions)))

    def states(self, layer: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the bank's hidden states at `layer`, for each context that has a map.

        Each pair is (last prompt token, mean over the answer), both (questions, hidden_size).
        """
        self.lm.check_layers(layer)
        files = capture_hidden_states(self._study).files
        self._study.store.verify_entries()
        states = files.load_layer(layer, "cpu")
        pairs = zip(states.x.numpy(), states.y.numpy(), strict=True)
        return dict(zip(files.paths, pairs, strict=True))


def get_column_name(name: str) -> str:
    """Return the function name of an import path, and any other name unchanged."""
    match = IMPORT_PATH.fullmatch(name)
    return match["function"] if match else name


def require_module(name: str) -> None:
    """Raise if the module of the import path `name` cannot be found. It is not executed."""
    module = name.removesuffix(get_column_name(name))[:-1]
    try:
        spec = find_spec(module)
    except ImportError:
        spec = None
    if spec is None or not spec.has_location:
        raise MapsimError(
            f"The predictor '{name}' needs a module '{module}', which is neither in the working "
            "directory nor installed. For a function f in my_file.py, write my_file:f."
        )


def run_custom_predictor(study: Study, name: str) -> pd.DataFrame:
    """Return the function's (sources, targets) matrix, uncached: its dependencies are unknown."""
    sources, targets = study.panel.sources, study.panel.targets
    shape = len(sources), len(targets)
    if isinstance(study.store, DryRunStore):
        study.store.notes.append(f"The predictor '{name}' was not run, and its work is left out.")
        return pd.DataFrame(np.random.default_rng(0).random(shape), sources, targets)
    try:
        function = pkgutil.resolve_name(name)
    except AttributeError as error:
        raise MapsimError(f"The predictor '{name}' cannot be loaded: {error}.") from error
    output = function(PredictorInputs(study))
    if isinstance(output, pd.DataFrame):
        output = output.reindex(index=sources, columns=targets)
    values = np.asarray(output, dtype=float)
    require(
        values.shape == shape and np.isfinite(values).any() and not np.isinf(values).any(),
        f"The predictor '{name}' must return numbers of shape (sources, targets) = {shape}, "
        f"with NaN for a missing cell and no inf. It returned {output!r:.200}.",
    )
    return pd.DataFrame(values, sources, targets)
