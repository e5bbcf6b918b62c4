"""Convert a table to the rows of results.json."""

from typing import Any

import pandas as pd


def convert_to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each row as a dict, with None for every missing value."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")
