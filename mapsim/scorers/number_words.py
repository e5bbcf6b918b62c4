"""Small English numbers, which questions and answers write as either words or digits."""

NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve"),
)


def parse_number(text: str) -> int:
    """Return the value of digits, or of one of `NUMBER_WORDS`."""
    return int(text) if text.isdecimal() else NUMBER_WORDS.index(text.casefold())
