"""Base class of the `inference.*` flags of the path and field stages."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass
class Rules:
    """Boolean flags whose defaults differ from the paper's behavior."""

    @classmethod
    def as_published(cls) -> Self:
        """Return the flags of `inference=published`, each the negation of its default."""
        return cls(
            **{
                flag.name: not flag.default
                for flag in fields(cls)
                if isinstance(flag.default, bool)
            }
        )
