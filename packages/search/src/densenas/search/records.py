"""What is stored about a search, its networks and their comparison."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import model_validator

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.architecture import Architecture, Size
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Document, added
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.measuring.measurement import Measurement
from densenas.search.settings import SearchSettings
from densenas.train.engine.plans import Plan
from densenas.train.records import TrainSettings
from densenas.train.tasks.results import Figures, Scores


class SearchPlan(Plan):
    """`table_hash` is None when MACs stand in for a table. With no steps, nothing was searched."""

    FORMAT: ClassVar[str] = "densenas-search-settings"

    space: AnySpace
    table_hash: str | None
    settings: SearchSettings


def refuse_unsearched(run: RunFolder) -> None:
    if run.search_result.exists() and not SearchPlan.load(run.search_settings).total_steps:
        raise DensenasError(
            f"{run.path} had too little time to search, so it has no ranked networks. Repeat its "
            "`densenas run` with more --max-minutes."
        )


class Rung(Figures):
    """The best part of a parent within one `budget`, and how it did after `steps` of training.

    `edges` and `ops` are its `Choice`. `losses` has one for each batch of validation images.
    """

    budget: float
    cost: float
    edges: tuple[int, ...]
    ops: tuple[tuple[int, int], ...]
    input_size: Size
    steps: int
    top1: float | None = added(None)
    map50: float | None = added(None)
    images: int
    losses: tuple[float, ...]


class SupernetHeader(Document):
    """Stored with the weights that all candidates share. `target` is the range of costs."""

    FORMAT: ClassVar[str] = "densenas-supernet"

    alpha: tuple[tuple[float, ...], ...]
    beta: tuple[float, ...]
    target: tuple[float, float] | None
    preprocessing: Preprocessing
    # For a pretrained space: the fine-tuned parent's channels, in the order that they have here.
    channel_order: dict[str, list[int]] | None = added(None)
    # For a pretrained space: from the search's own budget down.
    ladder: tuple[Rung, ...] = added(())

    def distribution(self, encoding: Encoding) -> Distribution:
        return Distribution(encoding, np.array(self.alpha), np.array(self.beta))


class Derived(Figures):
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

    supernet_top1: float | None = None
    supernet_map50: float | None = added(None)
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


Kind = Literal["found", "random", "mobilenet-v2", "parent", "distilled-parent"]


class Contender(Figures):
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

    def scored(self, seeds: Sequence[Scores]) -> "Contender":
        return self.replace(**{key: [getattr(s, key) for s in seeds] for key in seeds[0].COMPARED})


class Comparison(Document):
    FORMAT: ClassVar[str] = "densenas-comparison"

    settings: TrainSettings
    batch_size: int | None = None
    contenders: tuple[Contender, ...]
