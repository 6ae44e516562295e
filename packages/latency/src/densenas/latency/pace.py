"""Timing at a camera's pace. After a pause, a call finds cold caches and a slow clock."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from densenas.core.ops.layers import Segment
from densenas.latency.backends.base import Backend
from densenas.latency.timer import Job, Samples, Scale, Timer, Timing, slowdown_at
from densenas.latency.timing.runner import Runner

USUAL_FPS = 30.0
_FRAMES_IN_TURN, _ENOUGH_FRAMES, _USUAL_ROUNDS = 3, 120, 6
# A card keeps its clocks up for a while after hard work.
_SETTLING_S = 2.0
_FRAMES_AT_ONCE = 60


def _settle(backend: Backend, runner: Runner, period_s: float) -> None:
    if backend.card:
        backend.runtime.run_paced([runner], [math.ceil(_SETTLING_S / period_s)], 0, period_s)


def plain_loop_ms(backend: Backend, runner: Runner, fps: float, frames: int) -> list[float]:
    """Each call's time in the loop that an application would run, with nothing in between."""
    times_ms: list[float] = []
    if frames:
        _settle(backend, runner, 1 / fps)
    while left := min(frames - len(times_ms), _FRAMES_AT_ONCE):
        times_ms += backend.runtime.run_paced([runner], [left], 0, 1 / fps)[0]
        backend.monitor.sample()
    return times_ms


class PacedTimer(Timer):
    """Graphs take turns, a few frames each, and a time is the median of all of its frames.

    No gauge picks the quiet ones: it would warm the caches, and an application cannot pick either.
    """

    def __init__(
        self,
        backend: Backend,
        references: Sequence[Segment] = (),
        scale: Scale | None = None,
        fps: float | None = None,
    ) -> None:
        self._period_s = 1 / fps if fps else backend.period_s
        super().__init__(backend, references, scale)

    def job(self, segment: Segment) -> Job:
        job = super().job(segment)
        return replace(job, burst_ms=_FRAMES_IN_TURN * max(1e3 * self._period_s, job.burst_ms / 2))

    def default_budget_s(self, graphs: Sequence[Segment]) -> float:
        round_s = sum(self.job(graph).burst_ms for graph in graphs) / 1e3
        return min(1.25 * _USUAL_ROUNDS * round_s, 900.0)

    def _load(self, group: Sequence[Job]) -> dict[str, Runner]:
        runners = super()._load(group)
        _settle(self.backend, self._gauge, self._period_s)
        return runners

    def _run_rounds(self, members: list[tuple[Runner, Samples]]) -> None:
        """The references get from a fifth to a half of the frames."""
        many, few = max(len(members), 1), max(len(self._references), 1)
        frames = [_FRAMES_IN_TURN * math.ceil(few / many)] * len(members)
        frames += [_FRAMES_IN_TURN * max(1, round(many / few / 4))] * len(self._references)
        runners, kept = zip(*members, *self._references, strict=True)
        found = self.backend.runtime.run_paced(runners, frames, self._round, self._period_s)
        for samples, calls_ms in zip(kept, found, strict=True):
            samples.ms += calls_ms
            samples.rounds += [self._round] * len(calls_ms)
        self._round += 1

    def _evidence(self, key: str) -> int:
        return len(self._samples[key].ms)

    def _settled(self, key: str) -> bool:
        return self._evidence(key) >= _ENOUGH_FRAMES

    @property
    def scale(self) -> Scale:
        medians_ms = tuple(np.median(samples.ms) for _, samples in self._references)
        return self._given_scale or Scale(references_ms=medians_ms)

    def tail_ratio(self) -> float:
        """How many times its graph's median nine frames in ten take at most."""
        ratios = [np.divide(each.ms, np.median(each.ms)) for each in self._samples.values()]
        return max(float(np.quantile(np.concatenate(ratios), 0.9)), 1.0)

    def timings(self, keys: Iterable[str]) -> dict[str, Timing]:
        expected_ms, found = np.array(self.scale.references_ms), {}
        for key in keys:
            if (samples := self._samples.get(key)) is None:
                continue
            slowdowns = [
                float(np.median(np.array(its.ms)[np.isin(its.rounds, samples.rounds)]) / ms)
                for (_, its), ms in zip(self._references, expected_ms, strict=True)
            ]
            median_ms, p90_ms = np.quantile(samples.ms, [0.5, 0.9]).tolist()
            slowdown = slowdown_at(median_ms, expected_ms, slowdowns)
            found[key] = Timing(
                ms=median_ms / slowdown,
                uncorrected_ms=median_ms,
                median_ms=median_ms,
                p90_ms=p90_ms,
                spread_ms=(p90_ms - median_ms) / slowdown,
                samples=len(samples.ms),
                quiet=True,
            )
        return found


def network_timer(
    backend: Backend, references: Sequence[Segment] = (), scale: Scale | None = None
) -> Timer:
    """For whole networks, which are timed at the backend's pace if it has one."""
    return (PacedTimer if backend.settings.fps else Timer)(backend, references, scale)
