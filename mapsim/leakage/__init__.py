"""The leakage study: fine-tune a marker under one context, and measure it under the others.

An *implant* is a LoRA adapter that is trained to end answers with the marker under one *source*
context, and its *dose* is the rule that stops its training. The *grid* holds the change in the
marker's log-probability for each source and *target* context. The *battery* is a fixed set of
statistical tests of a predictor against the grid.

There are three question sets: the *bank* fits the *maps* (ridge regressions from the prompt's
hidden state to the answer's), the *probes* evaluate the grid, and `training` trains the implants.
"""
