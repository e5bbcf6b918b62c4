"""The HTML reports of the leakage study, built as `mapsim.report.content` objects."""
