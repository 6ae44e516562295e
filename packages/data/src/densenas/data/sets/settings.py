"""The choices that settle an ambiguous layout."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from densenas.core.storage.records import Record, added


class ReadingSettings(Record):
    """How to read folders, sheets and pixels. A run stores these with the path of its data."""

    class_depth: int = Field(default=1, ge=1, le=32)
    """How many levels of folders make a class."""
    no_splits: bool = False
    """Take no folder or column for a split, not even one that is called train."""
    label_column: str | None = None
    """A sheet's column of labels. By default it is found by its name."""
    split_column: str | None = None
    """A sheet's column of splits. By default it is found by its name or its values."""
    exact_labels: bool = False
    """Keep labels apart that differ only in case, spacing or invisible characters.

    CVAT's `no_label` is then a class too.
    """
    pixel_range: tuple[float, float] | None = None
    """The values that become black and white in images of more than 8 bits."""
    group_column: str | None = added(None)
    """A sheet's column that says which part, video or patient an image shows."""
    group_pattern: str | None = added(None)
    """A regular expression that finds the same in an image's path: in its brackets, if any."""
    labels: Literal["classes", "boxes"] | None = added(None)
    """Which to take, where images have both. By default, the layout decides."""

    @property
    def names_groups(self) -> bool:
        return bool(self.group_column or self.group_pattern)

    @property
    def flags(self) -> list[str]:
        """The words that say the same on a command line."""
        words = []
        for key, value in self.model_dump(exclude_defaults=True).items():
            shown = ":".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [f"--{key.replace('_', '-')}", *([] if value is True else [shown])]
        return words

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("a pixel range must go from low to high")
        if self.group_column and self.group_pattern:
            raise ValueError("give --group-column or --group-pattern, not both")
        try:
            re.compile(self.group_pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"--group-pattern is no regular expression ({error})") from None
        return self
