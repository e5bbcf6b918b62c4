"""The forward pass with transformers: batching, generation, hidden states and scoring."""
