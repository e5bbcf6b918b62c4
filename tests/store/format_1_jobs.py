"""The jobs that created format_1/store.zip.

The fixture represents users' existing stores, so only the release that wrote format 1 may
regenerate it:

    mkdir old && git archive 19279a0 | tar -x -C old
    git show fe9638f:tests/store/released.py > old/released.py
    cd old && OMP_NUM_THREADS=1 python released.py ../tests/store/format_1

The model is that of tests/tiny.py under a hub name, so reading the store needs no weights.
"""

from tests.command import make_tiny_study_overrides

MODEL, COMMIT = "lab/tiny", "1" * 40
SMALL_OVERRIDES = ["engine.device=cpu", "recipe.rank=1"]
BATTERY = [
    *make_tiny_study_overrides(MODEL),
    *SMALL_OVERRIDES,
    *["panel.contexts=[assistant,pirate,polite,order_1]", "compare=[gradient,whitened_gate]"],
    *["dose=lowdose", "recipe.learning_rate=0.002"],
]
PREDICT = [
    *[f"model.name={MODEL}", *SMALL_OVERRIDES, "recipe.learning_rate=0.0005", "recipe.batch=2"],
    *["stage=predict", "predictor=gradient", "verify=true", "panel.max_new_tokens=6"],
]


def create_snapshot_directory(cache):
    """Create and return the model's snapshot directory in a Hugging Face cache."""
    repository = cache / f"models--{MODEL.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    (directory := repository / "snapshots" / COMMIT).mkdir(parents=True)
    return directory
