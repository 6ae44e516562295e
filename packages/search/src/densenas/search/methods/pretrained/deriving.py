"""Choosing among the parts of a pretrained network."""

from densenas.core.spaces.encoding import Choice
from densenas.search.derivation.budget import Deriver
from densenas.search.derivation.ranking import CandidateRanker
from densenas.search.derivation.viterbi import WINDOW, Limits, best_within
from densenas.search.methods.pretrained.routes import routes_for, whole_choice


class PartRanker(CandidateRanker):
    # Parts differ by less than the noise of a small batch's statistics.
    LEAST_BATCH = 64
    # Their classifiers differ in confidence, which training evens out. Each counts at its best.
    LOGIT_SCALES = (1.0, 1.25, 1.5, 1.8, 2.2, 2.7)

    def _allowed_batches(self, size: int, candidates: int) -> float:
        """No route may go unseen, however short the supernet's training was."""
        return 3 * max(super()._allowed_batches(size, candidates), 2 * candidates)


class PartDeriver(Deriver):
    def _favourites(self, high: float, limits: Limits) -> list[Choice]:
        """α cannot compare sizes or exits, so each route's best goes on to be ranked."""
        encoding, costs = self.pricing.encoding, self.pricing.near(high)
        low, limits = 0 if limits else WINDOW * high, [*limits, *self.pricing.beyond(costs, high)]
        routes, found = routes_for(encoding, costs, high), []
        for route in routes:
            whole = whole_choice(encoding, route)
            if all(each.of(whole) <= most for each, most in ((costs, high), *limits)):
                found.append(whole)
            else:
                count = max(1, self.candidates // len(routes))
                found += best_within(
                    self.distribution.along(route), costs, low, high, count, limits
                )
        return found
