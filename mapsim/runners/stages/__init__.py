"""The stages that all studies share."""
