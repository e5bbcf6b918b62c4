"""The study's steps. Each function reuses its cache entries, and builds the missing ones.

    prompts → answers → captures → similarity
                 ├────→ baselines
                 └────→ implants → grid

A step with several modules is a subpackage. Torch and transformers are imported inside the
functions that build an entry, so a fully cached run never loads them.
"""
