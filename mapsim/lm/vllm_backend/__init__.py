"""Generate with vLLM in a subprocess."""
