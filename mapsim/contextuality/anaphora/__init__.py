"""The anaphora schema: masked sentences in which a model chooses between two nouns.

An *instance* is an ordered noun pair and an ordered triple of adjectives. It has three *contexts*
(sentences), each of which uses two of the adjectives. A *logit difference* is logit(first noun) −
logit(second noun) at the mask. In array shapes, k is the number of adjectives of a noun pair.
"""
