"""Estimate rates without the full fine-tune, for stage=predict and stage=contain."""
