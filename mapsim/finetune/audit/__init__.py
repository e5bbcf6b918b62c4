"""stage=audit: measure where an existing fine-tune shows a behavior."""
