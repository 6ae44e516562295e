"""How a time limit is shared out. Each share is of the time that is left when its stage begins."""

import time

TABLE_SHARE = 0.1  # For sampling.
LOADING_SHARE = 0.3  # For loading its graphs, which in TensorRT means building an engine for each.
DENSE_SEARCH_SHARE = 0.4
PRETRAINED_SEARCH_SHARE = 0.6  # It includes the teacher's training.
TEACHER_SHARE = 0.7  # Of that search's time.
TRIAL_SHARE = 0.1
# A stage keeps the rest for selection and evaluation, and for a machine that slows down.
SCHEDULE_SHARE = 0.8
# Waiting for a quiet machine must leave time for what follows, such as measuring again.
MEASURING_SHARE = 0.25
CLOSING_S = 20.0  # For the export and the report.


def end_of_share(share: float, deadline_s: float | None) -> float | None:
    """When a stage that begins now must end. Both times are readings of `time.monotonic`."""
    now_s = time.monotonic()
    return None if deadline_s is None else now_s + share * (deadline_s - now_s)
