"""What a search stores about its settings and its supernet."""

from typing import ClassVar

from densenas.core.files import Document
from densenas.core.model import Preprocessing
from densenas.core.space import Space
from densenas.search.engine.stages import Plan
from densenas.search.supernet.settings import SearchSettings


class SearchPlan(Plan):
    """`table_hash` is None when MACs stand in for a table."""

    FORMAT: ClassVar[str] = "densenas-search-settings"

    space: Space
    table_hash: str | None
    settings: SearchSettings


class SupernetHeader(Document):
    """Stored with the supernet's weights. `target` is the resolved range of costs."""

    FORMAT: ClassVar[str] = "densenas-supernet"

    alpha: tuple[tuple[float, ...], ...]
    beta: tuple[float, ...]
    target: tuple[float, float] | None
    preprocessing: Preprocessing
