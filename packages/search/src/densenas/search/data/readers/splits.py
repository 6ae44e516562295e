"""What people call their training, validation and test images."""

import re
from collections.abc import Mapping
from typing import TypeVar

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
