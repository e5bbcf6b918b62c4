"""Cached computations that studies share: behaviors, training rows, adapters, gradients, states."""
