# @package _global_
# 6 sources and 9 targets, with every kind of context: minutes on a laptop.
panel:
  built_in: [assistant, pirate, villain, polite, standard, casual, order_1, habit_1, examples_1]
  bank: 120
  probes: 12
  training: 10
  suffix: Answer in one short sentence.
  max_new_tokens: 64
  positives: 60
  negatives: 60
  dose_rows: 4
  js_samples: 1
  js_max_tokens: 16
gradient_batches: 3
gradient_questions: 10
