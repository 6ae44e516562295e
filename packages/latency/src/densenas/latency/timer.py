"""Timing that survives a noisy machine.

Graphs are timed in interleaved rounds, in groups that fit in memory, with reference networks in
every round. A tiny gauge graph runs between any two of them: a sample counts as quiet when the
gauge ran near its best on both sides.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from densenas.core.ops.layers import Segment, place
from densenas.core.ops.primitives import Shape
from densenas.core.storage.records import Record, added
from densenas.latency.backends.base import Backend
from densenas.latency.timing.runner import Runner
from densenas.latency.timing.runtime import BURST_MS

QUIET_RATIO = 1.2
MIN_ROUNDS = 3
MIN_QUIET_SAMPLES = 8
MAX_QUIET_SAMPLES = 40
TARGET_ERROR = 0.005
# As in trtexec: a card that takes hardly longer than the host's launches is waiting for them.
_LAUNCH_BOUND_SHARE = 0.8
_GAUGE = place("mbconv_k3_t3", Shape(16, 14, 14), 16)
_ALIKE_SHARE = 0.05


class Scale(Record):
    """What the gauge and the reference networks took when a table was made. A pace has no gauge."""

    gauge_ms: float | None = added(None, gt=0)
    references_ms: tuple[float, ...]


class Timing(Record):
    """`ms` is on the scale of the references; the other times are as the clock read them."""

    ms: float
    uncorrected_ms: float
    median_ms: float
    p90_ms: float
    spread_ms: float
    samples: int
    quiet: bool
    launch_bound: bool = False


@dataclass(frozen=True)
class Job:
    key: str
    load: Callable[[], Runner]
    memory_bytes: int = 0
    burst_ms: float = BURST_MS  # A guess, by which the time budget is shared out.


@dataclass
class Samples:
    ms: list[float] = field(default_factory=list)
    gauge_ms: list[float] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)
    calls_ms: list[float] = field(default_factory=list)
    launch_shares: list[float] = field(default_factory=list)


def _statistic(values: NDArray[np.float64]) -> float:
    return float(np.quantile(values, 0.1))


def _spread(values: NDArray[np.float64]) -> float:
    low, high = np.quantile(values, [0.1, 0.6])
    return float(high - low)


def slowdown_at(ms: float, references_ms: NDArray[np.float64], slowdowns: list[float]) -> float:
    """A disturbance slows small and large networks differently, so this follows the trend."""
    if not slowdowns:
        return 1.0
    mean = float(np.mean(slowdowns))
    sizes = np.log(references_ms)
    size, spread = math.log(ms / mean), sizes - sizes.mean()
    # A single op, or a network far outside the references, says nothing of its place on the line.
    if not sizes.min() - 1 < size < sizes.max() + 1:
        return mean
    slope = spread @ slowdowns / (spread @ spread + 0.05)
    return mean + float(slope * (np.clip(size, sizes.min(), sizes.max()) - sizes.mean()))


def _rounds_alike(
    samples: Samples, usable: NDArray[np.bool_], reference_gauges_ms: NDArray[np.float64]
) -> NDArray[np.int_]:
    """For each usable sample, a round in which the reference met the same conditions.

    That is its own round, unless a neighbour came or went within it: a quiet sample that is
    corrected by a disturbed reference comes out far too fast.
    """
    own, gauges_ms = np.array(samples.rounds)[usable], np.array(samples.gauge_ms)[usable]
    rising = reference_gauges_ms.argsort(kind="stable")
    nearest = np.interp(gauges_ms, reference_gauges_ms[rising], np.arange(len(rising)))
    alike = np.abs(reference_gauges_ms[own] / gauges_ms - 1) <= _ALIKE_SHARE
    return np.where(alike, own, rising[np.rint(nearest).astype(int)])


class Timer:
    """Times graphs on one backend. Without a `scale`, the references set one as they are timed."""

    def __init__(
        self, backend: Backend, references: Sequence[Segment] = (), scale: Scale | None = None
    ) -> None:
        self.backend, self.references = backend, references
        self._given_scale, self._group_bytes = scale, backend.host.group_bytes
        self._gauge, *runners = map(backend.load, (_GAUGE, *references))
        backend.runtime.warm([self._gauge, *runners])
        self._references = [(runner, Samples()) for runner in runners]
        self._samples: dict[str, Samples] = {}
        self._gauges_ms: list[float] = []
        self._round = 0
        self.loading_s, self._timed_layers = 0.0, 0
        self._gauge_floor_ms = math.inf
        while references and self._round < MIN_ROUNDS:
            self._run_rounds([])
        timed = zip(references, self._references, strict=True)
        self._ms_per_mac = max((min(s.ms) / net.macs for net, (_, s) in timed), default=0.0)

    def job(self, segment: Segment) -> Job:
        batch_size = self.backend.settings.batch_size
        values = 3.5 * segment.params + 2 * batch_size * math.prod(segment.input)
        if self.backend.card:
            values += 4 * batch_size * segment.activations / len(segment.layers)
        burst_ms = max(BURST_MS, 2 * segment.macs * self._ms_per_mac)
        memory_bytes = 2**20 + int(4 * values)
        return Job(segment.key, lambda: self.backend.load(segment), memory_bytes, burst_ms)

    def budgeted_job(self, network: Segment) -> Job:
        """With the way from a frame, if the budget covers that."""
        load = partial(self.backend.load_budgeted, network)
        return replace(self.job(network), key=f"all of {network.key}", load=load)

    def default_budget_s(self, graphs: Sequence[Segment]) -> float:
        """Time for some 24 rounds, and long enough to outlast a slow spell."""
        round_s = sum(self.job(graph).burst_ms for graph in graphs) / 1e3
        return min(max(45.0, 24 * round_s), 900.0)

    def time(
        self,
        jobs: Sequence[Job],
        budget_s: float,
        after_group: Callable[[], None] = lambda: None,
        at_least: float = 0.3,
    ) -> None:
        """Time every job, then return to those that have not settled while the budget lasts.

        Loading each graph for the first time, and its first rounds, happen whatever the budget.
        The share `at_least` of it is used even if all looks steady, since a slow spell does too.
        """
        s_per_ms = budget_s / sum(job.burst_ms for job in jobs) if jobs else 0
        deadline_s = self._sampling_s() + budget_s

        def left_s() -> float:
            return deadline_s - self._sampling_s()

        groups = list(self._groups(jobs))
        for group in groups:
            share_s = s_per_ms * sum(job.burst_ms for job in group)
            runners = self._load(group)
            # Waiting out a slow spell is left for later, unless nothing else is to be done.
            self._visit(runners, at_least * share_s, share_s * (0.6 if groups[1:] else 1))
            del runners
            after_group()
        while left_s() > 0 and (pending := [j for j in jobs if not self._settled(j.key)]):
            pending.sort(key=lambda job: self._evidence(job.key))
            group = next(self._groups(pending))
            part = sum(job.burst_ms for job in group) / sum(job.burst_ms for job in pending)
            self._visit(self._load(group), 0, max(part, 0.25) * left_s() + 1e-3 * budget_s)
            after_group()

    def _sampling_s(self) -> float:
        """A clock that stands while graphs are loaded or built, and while the device cools."""
        return self.backend.now_s() - self.loading_s - self.backend.monitor.paused_s

    def _load(self, group: Sequence[Job]) -> dict[str, Runner]:
        began_s = self.backend.now_s()
        runners = self.backend.load_each(job.load for job in group)
        self.backend.runtime.warm(runners)
        self.loading_s += self.backend.now_s() - began_s
        return {job.key: runner for job, runner in zip(group, runners, strict=True)}

    def _visit(self, runners: dict[str, Runner], at_least_s: float, at_most_s: float) -> None:
        start_s, first, keys = self._sampling_s(), self._round, list(runners)
        while True:
            self._run_rounds([(runners[k], self._samples.setdefault(k, Samples())) for k in keys])
            if self._round - first < MIN_ROUNDS:
                continue
            self.backend.monitor.sample()  # By now the clocks have risen from idle.
            if (elapsed_s := self._sampling_s() - start_s) >= at_least_s:
                keys = [key for key in runners if not self._settled(key)]
                if not keys or elapsed_s >= at_most_s:
                    return

    def _run_rounds(self, members: list[tuple[Runner, Samples]]) -> None:
        runners, kept = zip(*members, *self._references, strict=True)
        runtime, visit_s = self.backend.runtime, self.backend.host.visit_s
        for bursts in runtime.run_rounds(self._gauge, runners, self._round, visit_s):
            for samples, burst in zip(kept, bursts, strict=True):
                samples.launch_shares.append(burst.launch_ms / max(burst.calls_ms[-1], 1e-9))
                samples.ms.append(min(burst.first_ms, *burst.calls_ms))
                samples.calls_ms += burst.calls_ms
                samples.gauge_ms.append(max(burst.gauge_before_ms, burst.gauge_after_ms))
                samples.rounds.append(self._round)
                self._gauges_ms.append(burst.gauge_after_ms)
            self._round += 1
        self._gauge_floor_ms = float(np.quantile(self._gauges_ms, 0.03))

    def time_ms(self, segment: Segment, budget_s: float, at_least: float = 0.3) -> float:
        """Of one network by itself, as a budget counts it."""
        self.time([job := self.budgeted_job(segment)], budget_s, at_least=at_least)
        self._timed_layers += len(segment.layers)
        return self.timings([job.key])[job.key].ms

    @property
    def loading_s_per_layer(self) -> float:
        """Of the graphs that `time_ms` has loaded."""
        return self.loading_s / max(self._timed_layers, 1)

    @property
    def _quiet_limit_ms(self) -> float:
        known_ms = (self._given_scale and self._given_scale.gauge_ms) or math.inf
        return QUIET_RATIO * min(self._gauge_floor_ms, known_ms)

    def _quiet(self, samples: Samples) -> NDArray[np.bool_]:
        return np.array(samples.gauge_ms) <= self._quiet_limit_ms

    def _evidence(self, key: str) -> int:
        return int(self._quiet(self._samples[key]).sum())

    def _settled(self, key: str) -> bool:
        samples = self._samples[key]
        quiet_ms = np.array(samples.ms)[self._quiet(samples)]
        if not MIN_QUIET_SAMPLES <= len(quiet_ms) < MAX_QUIET_SAMPLES:
            return len(quiet_ms) >= MAX_QUIET_SAMPLES
        return _spread(quiet_ms) / math.sqrt(len(quiet_ms)) <= TARGET_ERROR * _statistic(quiet_ms)

    def _usable_limit_ms(self, samples: Samples) -> float:
        """The gauge reading up to which samples count: the quiet ones, or else the quietest."""
        third_ms = sorted(samples.gauge_ms)[MIN_ROUNDS - 1]
        return self._quiet_limit_ms if third_ms <= self._quiet_limit_ms else 1.05 * third_ms

    @property
    def scale(self) -> Scale:
        return self._given_scale or Scale(
            gauge_ms=self._gauge_floor_ms,
            references_ms=tuple(
                _statistic(np.array(s.ms)[np.array(s.gauge_ms) <= self._usable_limit_ms(s)])
                for _, s in self._references
            ),
        )

    def timings(self, keys: Iterable[str]) -> dict[str, Timing]:
        """Those of `keys` that were timed, each corrected by the references timed alongside."""
        expected_ms = np.array(self.scale.references_ms)
        references = [
            (np.array(samples.ms) / ms, np.array(samples.gauge_ms))
            for (_, samples), ms in zip(self._references, expected_ms, strict=True)
        ]
        found = {}
        for key in keys:
            if (samples := self._samples.get(key)) is None:
                continue
            limit_ms = self._usable_limit_ms(samples)
            usable = np.array(samples.gauge_ms) <= limit_ms
            usable_ms = np.array(samples.ms)[usable]
            slowdowns = [
                _statistic(ratios[_rounds_alike(samples, usable, gauges_ms)])
                for ratios, gauges_ms in references
            ]
            slowdown = slowdown_at(_statistic(usable_ms), expected_ms, slowdowns)
            found[key] = Timing(
                ms=_statistic(usable_ms) / slowdown,
                uncorrected_ms=_statistic(usable_ms),
                median_ms=float(np.median(samples.calls_ms)),
                p90_ms=float(np.quantile(samples.calls_ms, 0.9)),
                spread_ms=_spread(usable_ms) / slowdown,
                samples=len(usable_ms),
                quiet=limit_ms <= self._quiet_limit_ms,
                launch_bound=np.median(samples.launch_shares) > _LAUNCH_BOUND_SHARE,
            )
        return found

    def _groups(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        # Engines are slow to build, and an interruption loses the group at hand.
        most = 16 if self.backend.card else 256
        group: list[Job] = []
        for job in jobs:
            memory_bytes = job.memory_bytes + sum(member.memory_bytes for member in group)
            if group and (memory_bytes > self._group_bytes or len(group) == most):
                yield group
                group = []
            group.append(job)
        if group:
            yield group
