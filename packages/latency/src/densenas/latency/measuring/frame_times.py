"""What a frame costs beside the network: the way to it, and decoding a file."""

from typing import NamedTuple

from densenas.latency.backends.base import Backend
from densenas.latency.timer import Job, Timer
from densenas.latency.timing.runner import Runner

_SECONDS = 2.0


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
    timer = Timer(backend)
    timer.time(jobs, min(_SECONDS, max_seconds), at_least=1)
    ms = {key: timing.ms for key, timing in timer.timings(job.key for job in jobs).items()}
    unit = ms["path" if backend.settings.frame_size else "network"]
    ms = {key: measured_ms * (value / unit) for key, value in ms.items()}
    return FrameTimes(ms["network"], ms["path"], ms.get("decode"))
