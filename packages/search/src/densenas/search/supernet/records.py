"""What a search stores about its settings and its supernet."""

from typing import ClassVar

from densenas.core.files import Document, added
from densenas.core.model import Preprocessing
from densenas.core.space import AnySpace
from densenas.search.engine.stages import Plan
from densenas.search.supernet.settings import SearchSettings


class SearchPlan(Plan):
    """`table_hash` is None when MACs stand in for a table."""

    FORMAT: ClassVar[str] = "densenas-search-settings"

    space: AnySpace
    table_hash: str | None
    settings: SearchSettings


class SupernetHeader(Document):
    """Stored with the supernet's weights. `target` is the resolved range of costs."""

    FORMAT: ClassVar[str] = "densenas-supernet"

    alpha: tuple[tuple[float, ...], ...]
    beta: tuple[float, ...]
    target: tuple[float, float] | None
    preprocessing: Preprocessing
    # For a pretrained space: the fine-tuned parent's channels, in the order that they have here.
    channel_order: dict[str, list[int]] | None = added(None)
