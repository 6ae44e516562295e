"""What makes the networks of a comparison equal in cost."""

from densenas.core.spaces.architecture import Architecture
from densenas.latency.timer import Timer

# How far a baseline's cost may be from the found network's.
TOLERANCE = 0.025
_MEASURE_SECONDS = 2.0


def measured_alone_ms(timer: Timer | None, network: Architecture) -> float | None:
    return timer.time_ms(network.whole, _MEASURE_SECONDS) if timer else None
