"""The kinds of space, as a stored file tells them apart."""

from typing import Annotated

from pydantic import Discriminator, Tag

from densenas.core.spaces.dense import Space
from densenas.core.spaces.parent import ParentSpace


def _kind(value: object) -> str | None:
    if isinstance(value, dict):
        return ParentSpace.KIND if "input_sizes" in value else Space.KIND
    return getattr(value, "KIND", None)


AnySpace = Annotated[
    Annotated[Space, Tag(Space.KIND)] | Annotated[ParentSpace, Tag(ParentSpace.KIND)],
    Discriminator(_kind),
]
