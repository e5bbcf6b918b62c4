"""`trainer_config=`: the settings of a fine-tune, from TRL, axolotl or LLaMA-Factory."""
