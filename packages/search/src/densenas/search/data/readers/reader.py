"""One reading of some data, and the helpers for names that all readers use."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

from densenas.search.data.reading import ReadingSettings

_NAMED = 4


@dataclass
class Reader:
    """The settings of one reading, and what it has to say. See `Data`."""

    settings: ReadingSettings
    layout: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def some(names: Iterable[object]) -> str:
    """The first few, for a message."""
    listed = [f"'{name}'" for name in names]
    more = f" and {len(listed) - _NAMED:,} more" if len(listed) > _NAMED else ""
    return ", ".join(listed[:_NAMED]) + more


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """Without spaces, control characters and the marks that choose a character's style."""
    return "".join(
        c
        for c in text
        if unicodedata.category(c) not in ("Cc", "Cf", "Zs", "Zl", "Zp") and c != "\ufe0f"
    )
