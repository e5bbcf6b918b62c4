# @package _global_
# The published 16 sources, 26 targets and 400 bank questions, with short answers and few
# evaluation questions.
defaults:
  - small
  - _self_

panel:
  built_in: null
  bank: 400
  probes: 10
gradient_batches: 5
gradient_questions: 20
