"""The latency table: what each op of a space takes on one device, and the evidence for it."""

import copy
import hashlib
import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from densenas.core.errors import DensenasError, log
from densenas.core.ops.layers import Segment
from densenas.core.ops.primitives import Shape
from densenas.core.sources.resolve import Source
from densenas.core.spaces.architecture import Architecture, FixedParts, InputSize
from densenas.core.spaces.encoding import Costs, Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Document, Record, added, check_format
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.conditions import BackendSettings, Conditions
from densenas.latency.timer import Scale

# A calibrated entry never falls below this share of the measured one.
MIN_SHARE = 0.25
_MAX_NOISY_SHARE = 0.1
_MAX_ERROR_PERCENT = 5.0
# The key in `environment` for the share of ops whose time was that of launching them.
LAUNCH_BOUND = "launch_bound_share"
_MAX_LAUNCH_BOUND_SHARE = 0.25
# And for how many times as long the reference networks of an INT8 table take in FP32.
INT8_SPEED_UP = "int8_speed_up"
# And for a card's table that timed torch only because TensorRT was missing.
LACKED_TENSORRT = "lacked_tensorrt"
_LEAST_INT8_SPEED_UP = 1.05
_HEADROOM_RANGE = 0.03, 0.1
# The slowest frames differ far more from one minute to the next than the fastest do.
_PACED_HEADROOM, _MAX_TAIL_SHARE = 0.15, 0.35


class Entry(Record):
    """`quiet` is false when the machine was disturbed whenever this op was timed."""

    ms: float = Field(ge=0)
    spread_ms: float = Field(ge=0)
    samples: int = Field(ge=1)
    quiet: bool = True


class TimedNetwork(Record):
    architecture: Architecture
    ms: float = Field(gt=0)
    held_out: bool


class Calibration(Record):
    """An entry costs the sum of its features, each times its coefficient here.

    The last two are only fitted at a pace. A cold start fetches each node's code again, and costs
    small maps more for their size than large ones, which never fitted into the cache.
    """

    WARM_TERMS: ClassVar[int] = 7

    raw: float = 1.0
    per_network_ms: float = 0.0
    per_layer_ms: float = 0.0
    per_param_ms: float = 0.0
    per_mac_ms: float = 0.0
    per_activation_ms: float = 0.0
    per_output_ms: float = 0.0
    per_node_ms: float = added(0.0)
    per_root_activation_ms: float = added(0.0)

    @staticmethod
    def features(segment: Segment, raw_ms: float, first: bool) -> list[float]:
        counts = [segment.params, segment.macs, segment.activations, math.prod(segment.output)]
        cold = sum(len(layer.nodes) for layer in segment.layers), math.sqrt(segment.activations)
        return [raw_ms, first, len(segment.layers), *counts, *cold]

    def apply(self, segment: Segment, raw_ms: float, first: bool) -> float:
        terms = zip(self.features(segment, raw_ms, first), dict(self).values(), strict=True)
        return max(float(sum(value * weight for value, weight in terms)), MIN_SHARE * raw_ms)


class CacheTerm(Record):
    """Weights that outgrow the processor's cache are fetched again in every call."""

    knee_params: float = Field(ge=0)
    per_param_ms: float = Field(gt=0)

    def ms(self, params: int) -> float:
        return self.per_param_ms * max(0, params - self.knee_params)


class StatedError(Record):
    """On networks that took no part in the fit. About 95% lie within `bound_percent`."""

    networks: int = Field(ge=1)
    mean_percent: float = Field(ge=0)
    bound_percent: float = Field(ge=0)


class Pace(Record):
    """Of a table with `fps`, whose `networks` hold medians at that pace.

    Nine of their frames in ten took at most `tail_ratio` times that median.
    """

    scale: Scale
    tail_ratio: float = Field(ge=1)


class Table(Document):
    FORMAT: ClassVar[str] = "densenas-table"

    space: AnySpace
    conditions: Conditions
    created: str
    gpu_index: int | None = None
    environment: dict[str, float] = Field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    complete: bool = True
    error: StatedError | None = None
    calibration: Calibration = Calibration()
    cache_term: CacheTerm | None = added(None)
    # With a frame size: for each input size, as HxW, what the way from a frame adds to a network.
    resizing_ms: dict[str, float] = added({})
    scale: Scale | None = None
    pace: Pace | None = added(None)
    # Whether its `networks` were timed with their novelty, so that its predictions include that.
    has_novelty: bool = added(False)
    # Whether a detector's head was timed with its non-maximum suppression.
    has_nms: bool = added(False)
    references: tuple[Architecture, ...] = ()
    networks: tuple[TimedNetwork, ...] = ()
    entries: dict[str, Entry]
    # A loaded table keeps what its file held. Dumping it anew would add the fields of later
    # releases, and change the hash by which runs know it.
    _stored: dict[str, Any] | None = PrivateAttr(default=None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and dict(self) == dict(other)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copied = super().model_copy(update=update, deep=deep)
        copied._stored = None if update else self._stored
        return copied

    @property
    def content_hash(self) -> str:
        return str((self._stored or self.to_dict())["hash"])

    @property
    def settings(self) -> BackendSettings:
        return self.conditions.settings(self.gpu_index or 0)

    def graph_of(self, network: Architecture) -> Segment:
        """What its prediction for that network is of."""
        return network.shipped if self.has_novelty else network.whole

    def to_dict(self) -> dict[str, Any]:
        if self._stored:
            return copy.deepcopy(self._stored)
        values = super().to_dict()
        return {**values, "hash": _hash(values)}

    @classmethod
    def from_dict(cls, values: Any, source: str) -> Self:
        fields = check_format(values, cls.FORMAT, cls.VERSION, source)
        stated = fields.pop("hash", None)
        fix = "Restore it, or measure again with `latency build-lut --force`."
        try:
            table = cls.parse(fields, source)
        except DensenasError as error:
            raise DensenasError(f"{error}. {fix}") from None
        if stated != _hash({key: value for key, value in values.items() if key != "hash"}):
            raise DensenasError(f"{source} was edited: its content does not match its hash. {fix}")
        table._stored = copy.deepcopy(values)
        return table

    @property
    def doubts(self) -> list[str]:
        """Why the table is unreliable; empty when it is sound."""
        found = list(self.warnings)
        if self.space.finds_boxes and self.scale and not self.has_nms:
            found.append("it was measured before detectors suppressed overlapping boxes")
        noisy = sum(not entry.quiet for entry in self.entries.values())
        if noisy > _MAX_NOISY_SHARE * len(self.entries):
            found.append(f"the machine was never quiet for {noisy} of {len(self.entries)} entries")
        if self.error and self.error.mean_percent > _MAX_ERROR_PERCENT:
            found.append(f"its mean error on held-out networks is {self.error.mean_percent:.1f}%")
        return found

    @property
    def headroom(self) -> float:
        """The share of a budget to leave free, so that measuring again does not find it exceeded.

        The held-out error includes how far two timings of one network differ. The entries' spread
        is about how far a plain median lies above the table's statistic.
        """
        spreads = [entry.spread_ms / entry.ms for entry in self.entries.values() if entry.ms]
        error = self.error.mean_percent / 100 if self.error else 0.0
        least, most = _HEADROOM_RANGE
        if self.pace:
            return 1 - (1 - self.tail_share) * (1 - _PACED_HEADROOM)
        return min(max(2 * error + statistics.median(spreads or [0.0]), least), most)

    @property
    def tail_share(self) -> float:
        """The share of a budget that lies between the predicted median and nine frames in ten."""
        return min(1 - 1 / self.pace.tail_ratio, _MAX_TAIL_SHARE) if self.pace else 0.0

    @property
    def network_scale(self) -> Scale | None:
        return self.pace.scale if self.pace else self.scale

    @property
    def fallback_notice(self) -> str | None:
        if not self.environment.get(LACKED_TENSORRT):
            return None
        return (
            "The table timed eager torch because TensorRT was not found, so it does not predict "
            "an engine. `densenas doctor` says how to install TensorRT. Then build the table "
            "again with --force."
        )

    @property
    def launch_notice(self) -> str | None:
        """No doubt in itself: the stated error shows how far the calibration makes up for it."""
        share = self.environment.get(LAUNCH_BOUND, 0.0)
        if share <= _MAX_LAUNCH_BOUND_SHARE:
            return None
        graphs = "" if self.conditions.options.get("cuda_graphs") else "--cuda-graphs or "
        return (
            f"For {share:.0%} of the ops, the card was waiting for the host to launch them, so the "
            "table says more about the number of layers than about their size. Build it with "
            f"{graphs}a larger --batch-size, if you can deploy that way."
        )

    @property
    def int8_notice(self) -> str | None:
        if (gain := self.environment.get(INT8_SPEED_UP, math.inf)) > _LEAST_INT8_SPEED_UP:
            return None
        return (
            f"INT8 is no faster than FP32 here: this space's networks take {1 / gain:.2f} times as "
            "long in it. Use --precision fp32, or see `densenas doctor` for another backend."
        )

    def warn_if_unreliable(self) -> None:
        if self.fallback_notice:
            log.warning("%s", self.fallback_notice)
        if self.doubts:
            log.warning(
                "This table is unreliable: %s. Stop other work on the device and run `latency "
                "build-lut --force`, perhaps with a larger --max-seconds.",
                "; ".join(self.doubts),
            )

    def check_fits(self, user: FixedParts) -> None:
        """Refuse a network or space that this table cannot price."""
        mine = self.space
        if not self.complete:
            raise DensenasError(
                "The table is unfinished. Run the same `latency build-lut` again to continue it."
            )
        if not set(user.input_shapes) <= set(mine.input_shapes):
            height, width = user.input_size
            raise DensenasError(
                f"The table was built for {mine.inputs} input, and this needs "
                f"{user.input_shape}. Build one with `latency build-lut --input-size "
                f"{height}x{width} --channels {user.channels}`."
            )
        if user.finds_boxes != mine.finds_boxes:
            kinds = ("classifiers", "detectors")[:: -1 if mine.finds_boxes else 1]
            raise DensenasError(
                "The table is for {}, and not for {}. Give these images to `latency build-lut "
                "--data` for another.".format(*kinds)
            )
        if user.classes != mine.classes:
            log.info(
                "The table's classifier has %d classes; its time is used for %d.",
                *(mine.classes, user.classes),
            )

    def _priced_as(self, segment: Segment) -> Segment:
        if segment.ends_network and segment.key not in self.entries:
            segment = self.space.head_on(segment.input)
        if segment.key not in self.entries:
            raise DensenasError(
                f"The table (space '{self.space.name}') has no entry for '{segment.key}'. Add the "
                "op to the space and run `latency build-lut` again, or time the whole network with "
                "`latency measure`."
            )
        return segment

    def raw_ms(self, segment: Segment) -> float:
        return self.entries[self._priced_as(segment).key].ms

    def cost_ms(self, segment: Segment) -> float:
        """The calibrated time. A network takes the sum over its segments, and the cache term."""
        priced = self._priced_as(segment)
        first = self.space.begins_with(priced)
        return self.calibration.apply(priced, self.entries[priced.key].ms, first)

    def network_ms(self, architecture: Architecture) -> float:
        return sum(map(self.cost_ms, architecture.segments)) + self.cache_ms(architecture)

    def frame_cost_ms(self, shape: Shape) -> float:
        return self.resizing_ms.get(f"{shape.height}x{shape.width}", 0.0)

    def total_ms(self, architecture: Architecture) -> float:
        """All that a budget covers."""
        return self.network_ms(architecture) + self.frame_cost_ms(architecture.input_shape)

    def _budgeted_ms(self, segment: Segment) -> float:
        """A network's first segment pays for the frame, and so a larger input costs more."""
        first = bool(self.resizing_ms) and self.space.begins_with(segment)
        return self.cost_ms(segment) + first * self.frame_cost_ms(segment.input)

    def cache_ms(self, architecture: Architecture) -> float:
        if self.cache_term is None:
            return 0.0
        return self.cache_term.ms(sum(self._priced_as(p).params for p in architecture.segments))

    def linear_costs(self, encoding: Encoding) -> list[Costs]:
        """Below the cache term's knee and above it. A network costs the larger of the two."""
        below, term = encoding.costs(self._budgeted_ms), self.cache_term
        if term is None:
            return [below]
        above = encoding.costs(
            lambda p: self._budgeted_ms(p) + term.per_param_ms * self._priced_as(p).params
        )
        return [below, replace(above, fixed=above.fixed - term.per_param_ms * term.knee_params)]

    def range_ms(self, encoding: Encoding) -> tuple[float, float]:
        lows, highs = zip(*map(encoding.cost_range, self.linear_costs(encoding)), strict=True)
        return max(lows), max(highs)


def table_of(run: RunFolder | None) -> Table | None:
    """The copy that a run keeps of the table it used."""
    return Table.load(run.table) if run and run.table.exists() else None


def _hash(values: dict[str, Any]) -> str:
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def size_for(found: Source, table: Table | None, given: InputSize) -> Source:
    """A pretrained network runs at any size, so by default it takes the table's."""
    if given is None and table and found.pretrained:
        given = table.space.input_size
    return found.at_size(given)
