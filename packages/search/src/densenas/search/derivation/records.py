"""What is stored about derived networks."""

from typing import Any, ClassVar

from pydantic import model_validator

from densenas.core.spaces.architecture import Architecture, Size
from densenas.core.storage.documents import Document
from densenas.core.storage.records import Record
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.measuring.measurement import Measurement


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
    inherited_top1: float | None
    batch_size: int | None
    predicted_ms: float | None
    measured_ms: float | None
    measurement: Measurement | None
    warnings: tuple[str, ...]
    parent: str | None = None
    input_size: Size | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_size(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("architecture"), dict | Architecture):
            return {**values, "input_size": dict(values["architecture"]).get("input_size")}
        return values


class SearchResult(Derived, Document):
    """`supernet_top1` is the validation accuracy of the supernet as it was trained to run: along
    the derived path if paths were sampled, and with all its connections otherwise. Like
    `inherited_top1`, it is None if there was too little time to search.
    """

    FORMAT: ClassVar[str] = "densenas-search-result"

    supernet_top1: float | None
    history: tuple[dict[str, float], ...]

    def save_in(self, run: RunFolder) -> None:
        self.architecture.save(run.architecture)
        if self.measurement:
            self.measurement.save(run.measurement)
        self.save(run.search_result)


class DerivedFile(Derived, Document):
    """A network derived after the search, and the file that holds its architecture."""

    FORMAT: ClassVar[str] = "densenas-derived"

    path: str
    search_hash: str


class Front(Document):
    FORMAT: ClassVar[str] = "densenas-front"

    points: tuple[DerivedFile, ...]
