"""Linear maps from a prompt's hidden state to its answer's, and the similarity between maps.

A *map* is a ridge regression from the hidden state at the last prompt token to the mean hidden
state over the answer. One is fitted per *context* (prompt condition) and layer. Its penalty is
selected by generalized cross-validation (GCV).
"""

MAP_PREDICTORS = ("directional", "symmetric", "mean_target", "excess", "agreement", "displacement")
MIN_VALID_FRACTION = 0.8
"""A context with a smaller fraction of valid rows gets no map."""
MIN_SKILL = 0.1
"""Below this held-out R² on their own contexts, maps barely beat predicting the mean."""
RIDGE_PENALTIES = tuple(10 ** (power / 2) for power in range(-4, 9))
"""The candidate ridge penalties, log-spaced from 0.01 to 10,000."""
