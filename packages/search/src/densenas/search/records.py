"""What a search stores."""

from typing import ClassVar

from densenas.core.arch import Architecture
from densenas.core.files import Document, Record
from densenas.core.model import Preprocessing
from densenas.core.space import Space
from densenas.latency.measurement import Measurement
from densenas.search.settings import SearchSettings
from densenas.search.stages import Plan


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


class Derived(Record):
    """One derived network. `inherited_top1` is on the validation split, with supernet weights.

    `target` is in milliseconds, or in millions of MACs without a table. `blocks` are the numbers,
    in the space, of those on its path.
    """

    architecture: Architecture
    blocks: tuple[int, ...]
    macs: int
    params: int
    target: float | None
    margin_percent: float
    candidates: int
    inherited_top1: float
    batch_size: int | None
    predicted_ms: float | None
    measured_ms: float | None
    measurement: Measurement | None
    warnings: tuple[str, ...]


class SearchResult(Derived, Document):
    """`supernet_top1` is the validation accuracy of the supernet as it was trained to run: along
    the derived path if paths were sampled, and with all its connections otherwise.
    """

    FORMAT: ClassVar[str] = "densenas-search-result"

    supernet_top1: float
    history: tuple[dict[str, float], ...]


class DerivedFile(Derived, Document):
    """A network derived after the search, and the file that holds its architecture."""

    FORMAT: ClassVar[str] = "densenas-derived"

    path: str
    search_hash: str


class Front(Document):
    FORMAT: ClassVar[str] = "densenas-front"

    points: tuple[DerivedFile, ...]
