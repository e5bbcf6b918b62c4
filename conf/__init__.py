"""Hydra finds the configs in an installed wheel through this package."""
