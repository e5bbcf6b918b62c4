"""The studies' Hydra schemas, and the parsing and validation of overrides."""
