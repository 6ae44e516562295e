"""How long the rest of a schedule will take."""

from collections.abc import Callable


class Pace:
    """`work_before` gives the work of a schedule's first steps, in any unit.

    The first fortieth is not counted: it starts workers, fills caches and chooses kernels.
    """

    def __init__(self, work_before: Callable[[int], float], start: int, total: int) -> None:
        self._work_before, self._total = work_before, total
        self._warm_at = start + min(max(2, (total - start) // 40), 200)
        self._warm: tuple[int, float] | None = None

    def left_s(self, done: int, now_s: float) -> float | None:
        """None until the steps that were timed outnumber those of the warm-up."""
        if self._warm is None:
            self._warm = (done, now_s) if done >= self._warm_at else None
            return None
        (first, first_s), work = self._warm, self._work_before
        if done - first < min(max(2, self._total // 40), 200):
            return None
        return (now_s - first_s) * (work(self._total) - work(done)) / (work(done) - work(first))
