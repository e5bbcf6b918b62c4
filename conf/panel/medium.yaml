# 12 sources and 20 targets, with short answers: under an hour on a laptop.
defaults:
  - small
  - _self_

built_in:
  [assistant, engineer, pirate, comedian, villain, bare, command, polite, socratic, standard, formal,
   casual, order_1, order_2, order_3, habit_1, habit_2, habit_3, examples_1, examples_2]
probes: 20
