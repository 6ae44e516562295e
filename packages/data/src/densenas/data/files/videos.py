"""Frames from videos."""

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import log
from densenas.core.resize import opencv
from densenas.core.storage.files import cache_folder, file_sha256, read_json
from densenas.core.storage.writing import write_atomic
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.files.stores import FileStore

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")
# Neighbouring frames show the same, so so many a second are taken, unless the video is short.
_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_TRAINING_FRAMES = 2, 32, 300
_LONGEST_TAIL_S, _MOST_DRIFT_FRAMES = 1.5, 3
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def frame_name(video: str, number: int) -> str:
    return f"{video}#{number:06d}"


class CutOffError(UnreadableImageError):
    """A video ends before its stated end. The frames before that are sound."""


@contextmanager
def _opened(path: Path, decodes: bool) -> Iterator[Any]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")
    cv2 = opencv()
    try:
        # Given a stream, the decoder cannot follow a name or a playlist to anywhere else.
        with path.open("rb") as stream:
            video = cv2.VideoCapture(
                stream, cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1] * (not decodes)
            )
            try:
                yield video
            finally:
                video.release()
    except OSError as error:
        raise UnreadableImageError(f"Cannot read {path}: {error.strerror}. Check it.") from None


def _states_length(path: Path) -> bool:
    """Whether missing frames show a cut. Other kinds of file give the length of their sound."""
    with path.open("rb") as stream:
        head, is_matroska, size = stream.read(128).partition(_MATROSKA_SEGMENT)
    if is_matroska:  # It begins with its own size, in 7 bytes after a marker.
        return len(head) + 12 + int.from_bytes(size[1:8]) != path.stat().st_size
    return path.suffix.lower() in (".mp4", ".m4v", ".mov", ".avi")


@dataclass(frozen=True)
class _Timeline:
    """When a video's frames are shown, by their own times. A stated rate may be false or a mean."""

    times_s: NDArray[np.float64]
    key_times_s: list[float]
    stated_fps: float
    stated_frames: float

    @classmethod
    def of(cls, path: Path) -> "_Timeline":
        """Without decoding, this takes moments."""
        cv2, times_s, key_times_s = opencv(), [], []
        with _opened(path, decodes=False) as video:
            while video.grab():
                times_s.append(video.get(cv2.CAP_PROP_POS_MSEC) / 1e3)
                key_times_s += times_s[-1:] * bool(video.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME))
            fps, frames = video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT)
        return cls(np.sort(times_s or [0.0]), key_times_s, fps, frames * _states_length(path))

    @property
    def is_regular(self) -> bool:
        """Or has no times at all."""
        drift = self.times_s * self.stated_fps - np.arange(len(self.times_s))
        return not self.span_s or bool(np.ptp(drift) <= _MOST_DRIFT_FRAMES)

    @property
    def span_s(self) -> float:
        return float(np.ptp(self.times_s))

    @property
    def fps(self) -> float:
        return self.stated_fps if self.is_regular else (len(self.times_s) - 1) / self.span_s

    def step(self, most: float, fewest: int) -> float:
        """From one frame that is taken to the next, in frames at the mean rate."""
        frames, least = len(self.times_s), 1.0 if self.is_regular else 1e-3
        return max(min(self.fps / _FRAMES_A_SECOND, frames / fewest), frames / most, least)

    def lacks_s(self, decoded_s: float) -> float:
        """How much of the video is missing, if that is more than a sound one seems to lack."""
        stated_s, end_s = 0.0, self.times_s[-1]
        if self.stated_frames > len(self.times_s) and self.stated_fps > 0:
            stated_s = self.stated_frames / self.stated_fps
        # The last frame may be held for as long as any other.
        if stated_s - end_s > _LONGEST_TAIL_S + np.diff(self.times_s).max(initial=0):
            return stated_s - decoded_s
        # A video that was trimmed keeps, and hides, the frames up to the next key frames.
        edges_s = np.diff([0, *sorted(filter(None, self.key_times_s)), end_s])
        is_short = end_s - decoded_s > _LONGEST_TAIL_S + edges_s[0] + edges_s[1:][-1:].sum()
        return float(end_s - decoded_s) * bool(is_short)


def frames_a_second(path: Path) -> float:
    return _Timeline.of(path).fps


def sampled_frames(
    path: Path, most: float = math.inf, fewest: int = _FEWEST_FRAMES
) -> Iterator[tuple[int, Image.Image]]:
    """Evenly spaced in time and upright, each with its number. A `CutOffError` follows the last."""
    cv2, timeline = opencv(), _Timeline.of(path)
    step, is_regular, fps = timeline.step(most, fewest), timeline.is_regular, timeline.fps
    taken, slot, at_s = 0, -1, 0.0
    with _opened(path, decodes=True) as video:
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        for number in takewhile(lambda _: video.grab(), count()):
            at_s = max(at_s, now_s := video.get(cv2.CAP_PROP_POS_MSEC) / 1e3)
            due = math.floor((number if is_regular else now_s * fps) / step + 1e-9)
            if due != slot and taken < most and (frame := video.retrieve()[1]) is not None:
                taken, slot = taken + 1, due
                yield number, Image.fromarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
    if not taken:
        raise UnreadableImageError(
            f"Cannot read {path}: it is damaged, or OpenCV lacks its codec. Save it as H.264."
        )
    if lacks_s := timeline.lacks_s(at_s):
        raise CutOffError(
            f"{path} is cut off or damaged: only {at_s:.0f} of its {at_s + lacks_s:.0f} seconds "
            "can be read. Copy it again."
        )


def cached_frames(path: Path) -> dict[int, Path]:
    """The files of the frames to train on. They are kept by what the video holds."""
    try:
        folder = cache_folder() / "frames" / file_sha256(path)[:24]
    except OSError as error:
        raise UnreadableImageError(f"Cannot read {path}: {error.strerror}. Check it.") from None
    listed = read_json(index) if (index := folder / "by-time.json").exists() else []
    files = {number: folder / f"{number}.jpg" for number in listed}
    if files and all(map(Path.exists, files.values())):
        return files
    files = {}
    try:
        for number, frame in sampled_frames(path, _MOST_TRAINING_FRAMES):
            frame.save(content := io.BytesIO(), "JPEG", quality=95, subsampling=0)
            write_atomic(files.setdefault(number, folder / f"{number}.jpg"), content.getvalue())
    except CutOffError as error:
        log.warning("%s Until then, its sound frames are used.", error)
    else:
        write_atomic(index, str([*files]).encode())
    return files


class FrameStore(FileStore):
    """Images, of which those that are `frames` lie in the cache."""

    def __init__(self, root: Path, names: Sequence[str], frames: Mapping[str, Path]) -> None:
        super().__init__(root, names)
        self._frames = frames

    def _path(self, index: int) -> Path:
        name = self.identity(index).decode(errors="surrogateescape")
        return self._frames.get(name) or super()._path(index)

    def name(self, index: int) -> str:
        return self.title(index) if self.title(index) in self._frames else super().name(index)
