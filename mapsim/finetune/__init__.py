"""The stages that forecast, audit, contain and repair the leakage of a fine-tuned behavior."""
