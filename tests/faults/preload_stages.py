"""Imported once by the fork server, so that no job imports the stages' libraries again."""

import gc
from importlib import import_module

from mapsim.lm.loading.quantization import import_bitsandbytes

STAGE_MODULES = [
    "hydra._internal.hydra",
    "mapsim.contextuality.stages.corpus",
    "mapsim.deposon.stages.field",
    "mapsim.deposon.stages.paths",
    "mapsim.leakage.stages.battery",
    "mapsim.leakage.stages.behaviors",
    "mapsim.lm.inference.model",
    "mapsim.lm.training.adapters",
    "openai",
    "peft",
    "statsmodels.stats.proportion",
    "textblob.en",
    "transformers.models.llama.modeling_llama",
]

import_bitsandbytes()
for module_name in STAGE_MODULES:
    import_module(module_name)
# A full collection in a fork would otherwise copy every page of the imported objects.
gc.freeze()
gc.set_threshold(50_000, 10, 10)
