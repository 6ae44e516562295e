"""One reading of some data, and the helpers for names that all readers use."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from densenas.data.sets.settings import ReadingSettings

# Each split's images, as (name in the store, class name).
Listing = dict[str, list[tuple[str, str]]]
_NAMED = 4


@dataclass
class Reader:
    """The settings of one reading, and what it has to say. See `Data`, also for `as_released`."""

    settings: ReadingSettings
    as_released: bool = False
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


def class_called(name: str, class_names: Iterable[str]) -> str | None:
    """That very one, or else one that differs only in case."""
    alike = [each for each in class_names if each.casefold() == composed(name).casefold()]
    return name if name in alike else next(iter(alike), None)


def visible(text: str) -> str:
    """Without spaces, control characters and the marks that choose a character's style."""
    return "".join(
        c
        for c in text
        if unicodedata.category(c) not in ("Cc", "Cf", "Zs", "Zl", "Zp") and c != "\ufe0f"
    )


T = TypeVar("T")
_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "tst"), "test"),
}
_FILLER = "(?:data)?(?:sets?|splits?|images?|imgs?|photos|pics|dir|folder)?"


def split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split that a name mentions, and its other words: `seg_train` gives train and `seg`."""
    split, rest = None, []
    for word in re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        if match := re.fullmatch(f"{_FILLER}({'|'.join(_WORDS)}){_FILLER}", word):
            split = split or _WORDS[match[1]]
        elif not re.fullmatch(_FILLER, word):
            rest.append(word)
    return split, tuple(rest)


def split_of(name: str) -> str | None:
    return split_and_rest(name)[0]


def merge_splits(listing: Mapping[str, list[T]]) -> tuple[list[T], list[T]]:
    """A lone `val` is test data, as in ImageNet. Beside `test`, it joins the training images."""
    train, val, test = (listing.get(split, []) for split in ("train", "val", "test"))
    return (train + val, test) if test else (train, val)
