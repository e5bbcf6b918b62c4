"""The stages of study=deposon: a module for each, with its `run(settings, store)`."""
