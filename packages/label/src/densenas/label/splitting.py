"""Which labelled frames of videos become test images: one stretch of time, between gaps."""

from collections.abc import Sequence

import numpy as np

from densenas.label.files import LabelledFrame

_TEST_SHARE = 0.15
# So many seconds beside the test frames are left out, but at most this share of the video.
_GAP_S, _MOST_GAP_SHARE = 2.0, 0.05


def split_by_time(frames: Sequence[LabelledFrame]) -> list[LabelledFrame]:
    """The last stretch that has at least half of its share of the frames with a sure label."""
    timed = [one for one in frames if one.frame.video is not None]
    if not (count := int(_TEST_SHARE * len(timed))):
        return [*frames]
    sure = np.convolve(
        [any(f.is_sure for f in one.found) for one in timed], np.ones(count), "valid"
    )
    start = np.flatnonzero(sure >= sure.mean() / 2)[-1]
    tested = {one.frame for one in timed[start : start + count]}
    ends = timed[start].frame, timed[start + count - 1].frame
    lengths_s = {one.frame.video: one.frame.time_s for one in timed}

    def is_in_gap(one: LabelledFrame) -> bool:
        gap_s = min(_GAP_S, _MOST_GAP_SHARE * lengths_s.get(one.frame.video, 0))
        apart_s = (abs(e.time_s - one.frame.time_s) for e in ends if e.video == one.frame.video)
        return any(each <= gap_s for each in apart_s)

    return [
        one.replace(split="test") if one.frame in tested else one
        for one in frames
        if one.frame in tested or not is_in_gap(one)
    ]
