"""The stages of study=contextuality. Each module defines `run(settings, store)`."""
