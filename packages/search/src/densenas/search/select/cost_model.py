"""What a space's networks cost, and which targets lie within reach."""

import math

from densenas.core.errors import DensenasError
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice, Costs, Encoding
from densenas.latency.hosts.link import LinkError
from densenas.latency.measuring.devices import at_hand
from densenas.latency.measuring.verdict import check_pace
from densenas.latency.tables.table import Table
from densenas.search.select.viterbi import WINDOW, Limits

_MAX_MARGIN_PERCENT = 50.0


class CostModel:
    """A space's costs: a table's milliseconds, or else millions of MACs."""

    def __init__(self, encoding: Encoding, table: Table | None) -> None:
        if table:
            table.check_fits(encoding.space)
            table.warn_if_unreliable()
        self.encoding, self.table = encoding, table
        self._lines = (
            table.linear_costs(encoding)
            if table
            else [encoding.costs(lambda part: part.macs / 1e6)]
        )
        self.unit = f"ms at batch {table.conditions.batch_size}" if table else "million MACs"
        self.lowest, self.highest = (
            table.range_ms(encoding) if table else encoding.cost_range(self._lines[0])
        )

    def of(self, choice: Choice) -> float:
        return max(line.of(choice) for line in self._lines)

    def near(self, target: float | None) -> Costs:
        """Additive costs that are exact for most networks near `target`, and too low for others."""
        typical, first = Distribution(self.encoding), self._lines[0]
        if target and self._lines[1:]:
            typical = typical.tilt(first, typical.strength_for(first, target))
        return max(self._lines, key=typical.mean)

    def beyond(self, costs: Costs, high: float) -> Limits:
        """What else holds a network that is within `high` by those `costs` within it exactly."""
        return [(line, high) for line in self._lines if line is not costs]

    def check_target(self, target: float, margin_percent: float = 0.0) -> None:
        check_pace(self.table.conditions.fps if self.table else None, target)
        lowest = self.lowest / (1 - margin_percent / 100)
        highest = math.inf if self.encoding.space.is_open_ended else self.highest / WINDOW
        if not lowest <= target <= highest:
            margin = f" (with a margin of {margin_percent:.1f}%)" if margin_percent else ""
            raise DensenasError(
                f"A target of {target:g} is outside this space's range{margin}, {lowest:.4g} to "
                f"{self.highest:.4g} {self.unit}. Choose one inside it, or give "
                f"a {'smaller' if target < lowest else 'larger'} --input-size or another --space "
                "to `densenas run` or `latency build-lut`."
            )

    def margin_percent(self, given: float | None, measuring: bool) -> float:
        """By default none before a measurement, and the table's stated error without one."""
        if given is None:
            error = self.table.error if self.table and not measuring else None
            if not (error and self.table):
                return 0.0
            free = error.bound_percent + (100 - error.bound_percent) * self.table.tail_share
            return min(free, _MAX_MARGIN_PERCENT)
        if not 0 <= given <= _MAX_MARGIN_PERCENT:
            raise DensenasError(f"Give a --margin from 0 to {_MAX_MARGIN_PERCENT:g} percent.")
        return given

    def can_measure(self, wanted: bool) -> bool:
        try:
            return wanted and self.table is not None and at_hand(self.table)
        except LinkError:
            return True  # It may be back by the time that it is needed.

    def limits(self, max_macs: float | None, max_params: float | None) -> list[tuple[Costs, float]]:
        counts = [(lambda part: part.macs, max_macs), (lambda part: part.params, max_params)]
        return [(self.encoding.costs(count), most) for count, most in counts if most is not None]
