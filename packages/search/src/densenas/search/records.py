"""What is stored about a search, its networks and their comparison."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import model_validator

from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.architecture import Architecture, Size
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Document, Record, added
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.measuring.measurement import Measurement
from densenas.search.settings import SearchSettings
from densenas.train.engine.plans import Plan
from densenas.train.records import TrainSettings
from densenas.train.tasks.results import Score, Scores


class SearchPlan(Plan):
    """`table_hash` is None when MACs stand in for a table.

    A run that only fine-tunes its parent has no steps here, and names the space of its `subnets`.
    """

    FORMAT: ClassVar[str] = "densenas-search-settings"

    space: AnySpace
    table_hash: str | None
    settings: SearchSettings
    subnets: AnySpace | None = added(None)


class SupernetHeader(Document):
    """Stored with the weights that all candidates share. `target` is the range of costs."""

    FORMAT: ClassVar[str] = "densenas-supernet"

    alpha: tuple[tuple[float, ...], ...]
    beta: tuple[float, ...]
    target: tuple[float, float] | None
    preprocessing: Preprocessing
    # For a pretrained space: the fine-tuned parent's channels, in the order that they have here.
    channel_order: dict[str, list[int]] | None = added(None)

    def distribution(self, encoding: Encoding) -> Distribution:
        return Distribution(encoding, np.array(self.alpha), np.array(self.beta))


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
    inherited_top1: float | None = None
    inherited_map50: float | None = added(None)
    batch_size: int | None
    predicted_ms: float | None
    measured_ms: float | None
    measurement: Measurement | None
    warnings: tuple[str, ...]
    parent: str | None = None
    input_size: Size | None = None

    @property
    def inherited_score(self) -> Score:
        return Score(self.inherited_top1, self.inherited_map50)

    @model_validator(mode="before")
    @classmethod
    def _with_size(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("architecture"), dict | Architecture):
            return {**values, "input_size": dict(values["architecture"]).get("input_size")}
        return values


class SearchResult(Derived, Document):
    """`supernet_top1` is the validation accuracy of the supernet as it was trained to run: along
    the derived path if paths were sampled, and with all its connections otherwise. Like
    `inherited_top1`, it is None if the run only fine-tunes its parent.
    """

    FORMAT: ClassVar[str] = "densenas-search-result"

    supernet_top1: float | None = None
    supernet_map50: float | None = added(None)
    history: tuple[dict[str, float], ...]

    @property
    def supernet_score(self) -> Score:
        return Score(self.supernet_top1, self.supernet_map50)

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


Kind = Literal["found", "random", "mobilenet-v2", "parent", "distilled-parent"]


class Contender(Record):
    """`top1` holds the test accuracy for each training seed. The table cannot price MobileNetV2:
    where that is not measured, its `predicted_ms` is a rough estimate from its size.
    """

    name: str
    kind: Kind
    architecture: Architecture
    macs: int
    params: int
    predicted_ms: float | None
    measured_ms: float | None
    # For a pretrained space: the model that training starts from, relative to the run.
    start: str | None = added(None)
    top1: tuple[float, ...] = ()
    balanced_top1: tuple[float, ...] = ()
    map50: tuple[float, ...] = added(())
    map: tuple[float, ...] = added(())

    @property
    def score(self) -> Score:
        """The mean over the seeds."""
        return Score(*(fmean(each) if each else None for each in (self.top1, self.map50)))

    def scored(self, seeds: Sequence[Scores]) -> "Contender":
        return self.replace(**{key: [getattr(s, key) for s in seeds] for key in seeds[0].COMPARED})


class Comparison(Document):
    FORMAT: ClassVar[str] = "densenas-comparison"

    settings: TrainSettings
    batch_size: int | None = None
    contenders: tuple[Contender, ...]
