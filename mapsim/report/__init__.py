"""Figures, tables and the HTML report of every study. Only `content` is cheap to import."""
