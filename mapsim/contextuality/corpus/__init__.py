"""Extract noun pairs and their shared adjectives from a corpus, and analyze their scores."""
