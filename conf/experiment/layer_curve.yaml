# @package _global_
# Map similarity at several layers of the default model, compared with simpler predictors.
layers: [2, 8, 14, 20, 27]
compare: [symmetric, cosine, js]
