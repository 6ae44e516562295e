"""Meeting a budget: derive within it, choose by evidence, confirm by measurement."""

from dataclasses import dataclass

from densenas.core.errors import DensenasError
from densenas.core.paths import Choice, Costs, Distribution, Layout
from densenas.core.progress import log
from densenas.latency.measurement import Measurement, at_hand, measure
from densenas.latency.table import Table
from densenas.search.evaluation import Evaluation
from densenas.search.records import Derived
from densenas.search.selection import Judge
from densenas.search.viterbi import WINDOW, Limits, best_within, dearest_below, viterbi

_WIDENINGS = 3
_NARROWINGS = 3
_USED_SHARE = 0.9
_MAX_MARGIN_PERCENT = 50.0


class Pricing:
    """A space's costs: a table's milliseconds, or else millions of MACs."""

    def __init__(self, layout: Layout, table: Table | None) -> None:
        if table:
            table.check_fits(layout.space)
            table.warn_if_unreliable()
        self.layout, self.table = layout, table
        self.costs = layout.costs(table.cost_ms if table else lambda part: part.macs / 1e6)
        self.unit = f"ms at batch {table.conditions.batch_size}" if table else "million MACs"
        self.lowest, self.highest = layout.cost_range(self.costs)

    def check_target(self, target: float, margin_percent: float = 0.0) -> None:
        lowest = self.lowest / (1 - margin_percent / 100)
        if not lowest <= target <= self.highest / WINDOW:
            margin = f" (with a margin of {margin_percent:.1f}%)" if margin_percent else ""
            raise DensenasError(
                f"A target of {target:g} is outside this space's range{margin}, {lowest:.4g} to "
                f"{self.highest:.4g} {self.unit}. Choose one inside it, or change the space."
            )

    def margin_percent(self, given: float | None, measuring: bool) -> float:
        """By default none before a measurement, and the table's stated error without one."""
        if given is None:
            error = self.table.error if self.table and not measuring else None
            return min(error.bound_percent, _MAX_MARGIN_PERCENT) if error else 0.0
        if not 0 <= given <= _MAX_MARGIN_PERCENT:
            raise DensenasError(f"Give a --margin from 0 to {_MAX_MARGIN_PERCENT:g} percent.")
        return given

    def can_measure(self, wanted: bool) -> bool:
        return wanted and self.table is not None and at_hand(self.table)

    def limits(self, max_macs: float | None, max_params: float | None) -> list[tuple[Costs, float]]:
        counts = [(lambda part: part.macs, max_macs), (lambda part: part.params, max_params)]
        return [(self.layout.costs(count), most) for count, most in counts if most is not None]


@dataclass
class _Winner:
    """The best of the candidates at one margin."""

    choice: Choice
    cost: float
    margin_percent: float
    candidates: int
    measurement: Measurement | None
    warnings: list[str]

    @property
    def ms(self) -> float:
        """As measured, or 0 if it was not."""
        return (self.measurement and self.measurement.measured_ms) or 0.0

    def exceeds(self, target: float) -> bool:
        return self.ms > target


@dataclass
class Deriver:
    distribution: Distribution
    pricing: Pricing
    judge: Judge
    candidates: int
    measuring: bool

    def derive(
        self, target: float | None, margin: float = 0.0, limits: Limits = ()
    ) -> tuple[Derived, Evaluation]:
        """`margin` is in percent of the target. Without a target or limits, plain Viterbi."""
        layout, table = self.pricing.layout, self.pricing.table
        winner = self._winner(target, margin, limits)
        if target is not None and winner.exceeds(target):
            winner = self._brought_under(winner, target, limits)
        architecture = layout.architecture(winner.choice)
        scores = self.judge.inherited(winner.choice)
        derived = Derived(
            architecture=architecture,
            blocks=tuple(layout.edges[edge][0] for edge in winner.choice.edges),
            macs=architecture.macs,
            params=architecture.params,
            target=target,
            margin_percent=winner.margin_percent,
            candidates=winner.candidates,
            inherited_top1=scores.top1,
            batch_size=table.conditions.batch_size if table else None,
            predicted_ms=winner.cost if table else None,
            measured_ms=winner.measurement.measured_ms if winner.measurement else None,
            measurement=winner.measurement,
            warnings=tuple(winner.warnings),
        )
        return derived, scores

    def _winner(self, target: float | None, margin_percent: float, limits: Limits) -> _Winner:
        pricing = self.pricing
        found, warnings = self._candidates(target, margin_percent, limits)
        choice = self.judge.best(found)
        architecture = pricing.layout.architecture(choice)
        measurement = measure(architecture, pricing.table) if self.measuring else None
        cost = pricing.costs.of(choice)
        return _Winner(choice, cost, margin_percent, len(found), measurement, warnings)

    def _brought_under(self, winner: _Winner, target: float, limits: Limits) -> _Winner:
        """Widens the margin until the winner measures under the target."""
        for _ in range(_WIDENINGS):
            over = winner.margin_percent
            # Its neighbours share most of its layers, and so most of its error.
            wider = max(100 * (1 - winner.cost / winner.ms), over) + 0.5
            if target * (1 - wider / 100) < self.pricing.lowest:
                break
            log.info("Measured %.4g ms, over the target: deriving again.", winner.ms)
            winner = self._winner(target, wider, limits)
            if not winner.exceeds(target):
                return self._brought_closer(winner, over, target, limits)
        winner.warnings.append(
            f"The network measures {winner.ms:.4g} ms, which is over the target. Check "
            "the table with `latency validate`, or derive with a larger --margin."
        )
        return winner

    def _brought_closer(self, best: _Winner, over: float, target: float, limits: Limits) -> _Winner:
        """One network's error can widen the margin too far: bisects back towards `over`."""
        under = best.margin_percent
        for _ in range(_NARROWINGS):
            if best.ms >= _USED_SHARE * target:
                break
            log.info("Measured %.4g ms, far under the target: deriving again.", best.ms)
            winner = self._winner(target, (over + under) / 2, limits)
            if winner.exceeds(target):
                over = winner.margin_percent
            else:
                under, best = winner.margin_percent, max(best, winner, key=lambda each: each.ms)
        return best

    def _candidates(
        self, target: float | None, margin_percent: float, limits: Limits
    ) -> tuple[list[Choice], list[str]]:
        if target is None and not limits:
            return [viterbi(self.distribution)], []
        pricing = self.pricing

        def within(low: float, high: float) -> list[Choice]:
            return best_within(self.distribution, pricing.costs, low, high, self.candidates, limits)

        high = target * (1 - margin_percent / 100) if target else 2 * pricing.highest
        if found := within(WINDOW * high if target else 0.0, high):
            return found, []
        cost = dearest_below(pricing.layout, pricing.costs, high, limits)
        found = within(cost * (1 - 1e-9), cost * (1 + 1e-9)) if cost else []
        if not found:
            raise DensenasError(
                f"No network costs at most {high:.4g} {pricing.unit} within the limits on MACs and "
                "parameters. Raise them, or the target."
            )
        return found, [
            f"No network lies between {WINDOW * high:.4g} and {high:.4g} {pricing.unit}. This is "
            "the slowest one below that."
        ]
