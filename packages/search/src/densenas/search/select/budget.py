"""Meeting a budget: derive within it, choose by evidence, confirm by measurement."""

from dataclasses import dataclass

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.core.spaces.encoding import Choice
from densenas.latency.measuring.measurement import Measurement, measure_under
from densenas.latency.measuring.verdict import MAX_MEDIAN_RATIO
from densenas.latency.tables.table import Table
from densenas.search.records import Derived
from densenas.search.select.candidates import Candidates
from densenas.search.select.cost_model import CostModel
from densenas.search.select.viterbi import Limits
from densenas.train.tasks.results import Score, Scores

_WIDENINGS = 3
_NARROWINGS = 3
_USED_SHARE = 0.9
_NEXT_LOOP = 1.05  # The verdict comes from another loop, which may be this much slower.


@dataclass
class _Attempt:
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


@dataclass(frozen=True)
class Winner:
    """`inherited` is what its training starts from, and `scores` are on validation images."""

    derived: Derived
    inherited: Model | None
    scores: Scores | None


def _held_to_aim_ms(found: Measurement, table: Table) -> float:
    """A verdict needs more than `measured_ms`, which the headroom only partly allows for."""
    if not (found.measured_ms and found.median_ms and found.uncorrected_ms):
        return 0.0
    # A busy machine's slow calls say nothing of the network.
    if found.assured_ms:
        assured_ms = found.assured_ms * found.measured_ms / found.uncorrected_ms
        return max(found.measured_ms, (1 - table.headroom) * _NEXT_LOOP * assured_ms)
    median_ms = min(found.median_ms, MAX_MEDIAN_RATIO * found.measured_ms)
    return max(found.measured_ms, (1 - table.headroom / 2) * median_ms)


@dataclass
class Selection:
    candidates: Candidates
    cost_model: CostModel
    measuring: bool
    max_seconds: float | None = None

    def select(self, target: float | None, margin: float = 0.0, limits: Limits = ()) -> Winner:
        """`margin` is in percent of the target."""
        encoding, table = self.cost_model.encoding, self.cost_model.table
        aim = target and self._aim(target, margin)
        winner = self._attempt(aim, margin, limits)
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
        inherited, scores = self.candidates.inherited(winner.choice)
        score = scores.score if scores else Score()
        derived = Derived(
            architecture=architecture,
            blocks=tuple(encoding.edges[edge][0] for edge in winner.choice.edges),
            macs=architecture.macs,
            params=architecture.params,
            target=target,
            margin_percent=winner.margin_percent,
            candidates=winner.candidates,
            inherited_top1=score.top1,
            inherited_map50=score.map50,
            batch_size=table.conditions.batch_size if table else None,
            predicted_ms=winner.cost if table else None,
            measured_ms=winner.measurement.measured_ms if winner.measurement else None,
            measurement=winner.measurement,
            warnings=tuple(winner.warnings),
            parent=encoding.space.parent_name,
        )
        return Winner(derived, inherited, scores)

    def _attempt(self, target: float | None, margin_percent: float, limits: Limits) -> _Attempt:
        cost_model = self.cost_model
        high = target * (1 - margin_percent / 100) if target else 2 * cost_model.highest
        if target or limits:
            found, warnings = self.candidates.within(cost_model, target, high, limits)
        else:
            found, warnings = self.candidates.unbudgeted(cost_model), []
        choice = self.candidates.ranker.best(found) if self.candidates.ranker else found[0]
        architecture = cost_model.encoding.architecture(choice)
        measurement, ms = None, 0.0
        if self.measuring and (table := cost_model.table):
            measurement = measure_under(
                table,
                lambda backend: backend.load_budgeted(architecture.shipped),
                table.total_ms(architecture),
                self.max_seconds,
            )
            ms = _held_to_aim_ms(measurement, table)
        cost = cost_model.of(choice)
        return _Attempt(choice, cost, margin_percent, len(found), measurement, warnings, ms)

    def _brought_under(self, winner: _Attempt, target: float, limits: Limits) -> _Attempt:
        """Widens the margin until the winner measures under the target."""
        for _ in range(_WIDENINGS):
            over = winner.margin_percent
            # Its neighbours share most of its layers, and so most of its error.
            wider = max(100 * (1 - winner.cost / winner.ms), over) + 0.5
            if target * (1 - wider / 100) < self.cost_model.lowest:
                break
            log.info("Measured %.4g ms, not under %.4g ms: deriving again.", winner.ms, target)
            winner = self._attempt(target, wider, limits)
            if not winner.exceeds(target):
                return self._brought_closer(winner, over, target, limits)
        return winner

    def _brought_closer(
        self, best: _Attempt, over: float, target: float, limits: Limits
    ) -> _Attempt:
        """One network's error can widen the margin too far: bisects back towards `over`."""
        under = best.margin_percent
        for _ in range(_NARROWINGS):
            if best.ms >= _USED_SHARE * target:
                break
            log.info("Measured %.4g ms, far under the target: deriving again.", best.ms)
            winner = self._attempt(target, (over + under) / 2, limits)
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
        table, lowest = self.cost_model.table, self.cost_model.lowest / (1 - margin_percent / 100)
        headroom = table.headroom if table and self.measuring else 0.0
        # Exactly at the cheapest network's cost, rounding may leave none.
        return min(target, max((1 - headroom) * target, 1.001 * lowest))
