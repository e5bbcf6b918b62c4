"""The contextuality study: are a masked language model's choices of referent contextual?"""
