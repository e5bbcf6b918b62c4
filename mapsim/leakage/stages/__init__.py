"""The stages of study=leakage: a module for each, with its `run(settings, store)`."""
