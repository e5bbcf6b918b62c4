"""stage=repair: keep a trained adapter in some contexts, and restore the base model elsewhere."""
