"""Local and OpenAI-compatible chat models behind one interface, with cached replies."""
