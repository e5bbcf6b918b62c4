"""Measures of contextuality for any empirical model.

An *observable* is a measured variable, and a *context* is a set of observables measured together.
An *empirical model* gives each context's joint distribution. Its *vector* concatenates those
distributions. docs/contextuality-measures.md defines the measures.
"""

from .cycles import CycleMeasures, cycle_measures
from .fractions import contextual_fraction, signalling_fraction
from .judgement import Judgement, Judgements, judge, judge_each, judge_many
from .loading import read_models
from .model import EmpiricalModel

__all__ = [
    "CycleMeasures",
    "EmpiricalModel",
    "Judgement",
    "Judgements",
    "contextual_fraction",
    "cycle_measures",
    "judge",
    "judge_each",
    "judge_many",
    "read_models",
    "signalling_fraction",
]
