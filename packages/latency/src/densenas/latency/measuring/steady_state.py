"""Timing a network until the device has had a quiet spell, and what a frame costs beside it."""

from itertools import count
from typing import NamedTuple

from densenas.core.errors import log
from densenas.core.progress import duration
from densenas.latency.backends.base import Backend
from densenas.latency.measuring.verdict import MAX_MEDIAN_RATIO
from densenas.latency.pace import network_timer
from densenas.latency.timer import MIN_QUIET_SAMPLES, Job, Timer, Timing
from densenas.latency.timing.runner import Runner

_SPELL_S, _SPELL_ROUNDS = 1.5, 16
# With references, the gauge says when the machine is quiet. Without them, only time can.
_UNGAUGED_SPELL_S = 9.0
_QUIET_CORRECTION = 0.04
_PATIENCE_S = 6.0
_FRAME_TIMING_S = 2.0
_PACED_FRAMES = 120


def _unrest(timing: Timing) -> float:
    """At most 1 for a quiet spell. The budget plays no part, so waiting cannot favour a verdict."""
    correction = abs(timing.uncorrected_ms / timing.ms - 1) / _QUIET_CORRECTION
    excess = timing.median_ms / min(timing.ms, timing.uncorrected_ms) - 1
    scatter = excess / (MAX_MEDIAN_RATIO - 1)
    few = not timing.quiet or timing.samples < MIN_QUIET_SAMPLES
    return max(correction, scatter, 1.01 * few)


def quiet_timing(timer: Timer, runner: Runner, max_seconds: float) -> Timing:
    """That of the first quiet spell, or of the quietest within the time."""
    now_s, spells = timer.backend.now_s, []
    began_s, spell_s, told = now_s(), _SPELL_S if timer.references else _UNGAUGED_SPELL_S, False
    for key in map(str, count()):
        left_s = max(max_seconds - (now_s() - began_s), 1e-3)
        timer.time([Job(key, lambda: runner)], min(spell_s, left_s), at_least=1)
        spells.append(timing := timer.timings([key])[key])
        # Each network runs at least twice in a round.
        round_s = 2 * (timing.ms + sum(timer.scale.references_ms)) / 1e3
        spell_s, passed_s = max(spell_s, _SPELL_ROUNDS * round_s), now_s() - began_s
        if _unrest(timing) <= 1 or passed_s + spell_s / 2 >= max_seconds:
            break
        if passed_s > _PATIENCE_S and not told:
            log.info(
                "The device is busy. Waiting up to %s for a quiet spell.", duration(max_seconds)
            )
            told = True
    return min(spells, key=_unrest)


def paced_timing(timer: Timer, runner: Runner, max_seconds: float) -> Timing:
    """At a pace there are no quiet spells to pick. The references only put it on their scale."""
    frames = _PACED_FRAMES if timer.references else 1
    seconds = min(frames * timer.backend.period_s, max_seconds / 2)
    timer.time([Job("paced", lambda: runner)], seconds, at_least=1)
    return timer.timings(["paced"])["paced"]


class FrameTimes(NamedTuple):
    network_ms: float
    frame_ms: float
    decode_ms: float | None


def frame_times(
    backend: Backend,
    network: Runner,
    path: Runner,
    file: bytes | None,
    measured_ms: float,
    max_seconds: float,
) -> FrameTimes:
    """Side by side, on the scale of `measured_ms`, which is of what the budget covers."""
    jobs = [Job("network", lambda: network), Job("path", lambda: path)]
    if file:
        jobs.append(Job("decode", lambda: backend.runtime.load_decoding(file)))
    timer = network_timer(backend)
    timer.time(jobs, min(_FRAME_TIMING_S, max_seconds), at_least=1)
    ms = {key: timing.ms for key, timing in timer.timings(job.key for job in jobs).items()}
    unit = ms["path" if backend.settings.frame_size else "network"]
    ms = {key: measured_ms * (value / unit) for key, value in ms.items()}
    return FrameTimes(ms["network"], ms["path"], ms.get("decode"))
