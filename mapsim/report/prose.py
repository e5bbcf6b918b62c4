"""Format numbers and lists for the sentences of a report."""

import math


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_list(items: list[str]) -> str:
    """Join items as in "a, b and c"."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def format_count(amount: int, noun: str) -> str:
    """Format a count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def format_number(value: float, digits: int = 2) -> str:
    return "undefined" if math.isnan(value) else f"{value:z.{digits}f}".replace("-", "−")


def format_estimate(value: float, interval: tuple[float, float]) -> str:
    """Format a value with its interval, as in "0.67 [0.39, 0.84]"."""
    if any(map(math.isnan, (value, *interval))):
        return format_number(value)
    return f"{format_number(value)} [{format_number(interval[0])}, {format_number(interval[1])}]"


def format_p_value(p: float) -> str:
    if math.isnan(p):
        return "p undefined"
    return "p < 0.001" if 0 < p < 0.001 else f"p = {p:.3f}"
