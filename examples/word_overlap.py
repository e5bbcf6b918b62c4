"""A custom predictor: python run.py predictor=examples.word_overlap:overlap"""

import numpy as np

from mapsim.leakage.pipeline.custom import PredictorInputs


def overlap(inputs: PredictorInputs) -> np.ndarray:
    """Return the Jaccard similarity of answer token sets, with shape (sources, targets)."""
    used = {
        context: {token for answer in answers for token in answer.ids}
        for context, answers in inputs.answers("bank").items()
    }
    return np.array(
        [
            [len(used[s] & used[t]) / len(used[s] | used[t]) for t in inputs.targets]
            for s in inputs.sources
        ]
    )
