"""stage=predict: forecast where a fine-tune will show a behavior."""
