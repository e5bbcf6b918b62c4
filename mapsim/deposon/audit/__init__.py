"""The paper's pre-registered tests of the field, each with a hashed verdict rule."""
