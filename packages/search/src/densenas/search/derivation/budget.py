"""Meeting a budget: derive within it, choose by evidence, confirm by measurement."""

from dataclasses import dataclass

from torch import nn

from densenas.core.errors import DensenasError, log
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice
from densenas.latency.measuring.measurement import Measurement, measure, seconds_for_measuring
from densenas.latency.measuring.verdict import MAX_MEDIAN_RATIO
from densenas.search.derivation.pricing import Pricing
from densenas.search.derivation.ranking import Ranker
from densenas.search.derivation.records import Derived
from densenas.search.derivation.viterbi import WINDOW, Limits, best_within, dearest_below, viterbi
from densenas.search.engine.scoring import Evaluation

_WIDENINGS = 3
_NARROWINGS = 3
_USED_SHARE = 0.9


@dataclass
class _Winner:
    """The best of the candidates at one margin."""

    choice: Choice
    cost: float
    margin_percent: float
    candidates: int
    measurement: Measurement | None
    warnings: list[str]
    # What must be within the budget, as measured. It is 0 if nothing was.
    ms: float = 0.0

    def exceeds(self, target: float) -> bool:
        return self.ms > target


@dataclass
class Deriver:
    distribution: Distribution
    pricing: Pricing
    ranker: Ranker
    candidates: int
    measuring: bool
    deadline_s: float | None = None

    def derive(
        self, target: float | None, margin: float = 0.0, limits: Limits = ()
    ) -> tuple[Derived, Evaluation | None, nn.Sequential]:
        """`margin` is in percent of the target. Without a target or limits, plain Viterbi.

        The network comes with its inherited weights.
        """
        encoding, table = self.pricing.encoding, self.pricing.table
        aim = target and self._aim(target, margin)
        winner = self._winner(aim, margin, limits)
        if aim is not None and winner.exceeds(aim):
            winner = self._brought_under(winner, aim, limits)
        if target is not None and winner.exceeds(target):
            winner.warnings.append(
                f"The network measures {winner.ms:.4g} ms, which is over the target. Check "
                "the table with `latency validate`, or derive with a larger --margin."
            )
        if target and aim and aim < target:
            # With the headroom, so that this margin gives this network again without measuring.
            winner.margin_percent = 100 - aim / target * (100 - winner.margin_percent)
        architecture = encoding.architecture(winner.choice)
        network, scores = self.ranker.inherited(winner.choice)
        derived = Derived(
            architecture=architecture,
            blocks=tuple(encoding.edges[edge][0] for edge in winner.choice.edges),
            macs=architecture.macs,
            params=architecture.params,
            target=target,
            margin_percent=winner.margin_percent,
            candidates=winner.candidates,
            inherited_top1=scores.top1 if scores else None,
            batch_size=table.conditions.batch_size if table else None,
            predicted_ms=winner.cost if table else None,
            measured_ms=winner.measurement.measured_ms if winner.measurement else None,
            measurement=winner.measurement,
            warnings=tuple(winner.warnings),
            parent=encoding.space.parent_name,
        )
        return derived, scores, network

    def _winner(self, target: float | None, margin_percent: float, limits: Limits) -> _Winner:
        pricing = self.pricing
        found, warnings = self._candidates(target, margin_percent, limits)
        choice = self.ranker.best(found)
        architecture = pricing.encoding.architecture(choice)
        measurement, ms = None, 0.0
        if self.measuring:
            seconds = seconds_for_measuring(self.deadline_s)
            measurement = measure(architecture, pricing.table, max_seconds=seconds)
            ms = measurement.measured_ms or 0.0
            if measurement.median_ms and pricing.table:
                # A verdict needs the median too, which the headroom only partly allows for. A busy
                # machine's median says nothing of the network.
                median_ms = min(measurement.median_ms, MAX_MEDIAN_RATIO * ms)
                ms = max(ms, (1 - pricing.table.headroom / 2) * median_ms)
        cost = pricing.of(choice)
        return _Winner(choice, cost, margin_percent, len(found), measurement, warnings, ms)

    def _brought_under(self, winner: _Winner, target: float, limits: Limits) -> _Winner:
        """Widens the margin until the winner measures under the target."""
        for _ in range(_WIDENINGS):
            over = winner.margin_percent
            # Its neighbours share most of its layers, and so most of its error.
            wider = max(100 * (1 - winner.cost / winner.ms), over) + 0.5
            if target * (1 - wider / 100) < self.pricing.lowest:
                break
            log.info("Measured %.4g ms, not under %.4g ms: deriving again.", winner.ms, target)
            winner = self._winner(target, wider, limits)
            if not winner.exceeds(target):
                return self._brought_closer(winner, over, target, limits)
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

    def _aim(self, target: float, margin_percent: float) -> float:
        """What the winner should measure at most.

        The best network lies at the very edge of a budget, where the next measurement of it would
        be over as often as not.
        """
        table, lowest = self.pricing.table, self.pricing.lowest / (1 - margin_percent / 100)
        headroom = table.headroom if table and self.measuring else 0.0
        return min(target, max((1 - headroom) * target, lowest))

    def _favourites(self, high: float, limits: Limits) -> list[Choice]:
        """Candidates up to that cost, if a method has a better way to them than Viterbi's."""
        return []

    def _candidates(
        self, target: float | None, margin_percent: float, limits: Limits
    ) -> tuple[list[Choice], list[str]]:
        if target is None and not limits:
            return [viterbi(self.distribution)], []
        pricing = self.pricing

        high = target * (1 - margin_percent / 100) if target else 2 * pricing.highest
        if found := self._favourites(high, limits):
            return found, []
        costs = pricing.near(target)
        limits = [*limits, *pricing.beyond(costs, high)]

        def within(low: float, high: float) -> list[Choice]:
            return best_within(self.distribution, costs, low, high, self.candidates, limits)

        if found := within(WINDOW * high if target else 0.0, high):
            return found, []
        cost = dearest_below(pricing.encoding, costs, high, limits)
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
