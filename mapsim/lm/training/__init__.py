"""Create, load and train PEFT adapters."""
