"""Frames from videos."""

import hashlib
import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from PIL import Image

from densenas.core.resize import opencv
from densenas.core.storage.files import cache_folder, read_json
from densenas.core.storage.writing import write_atomic
from densenas.data.image_files import UnreadableImageError
from densenas.data.stores import FileStore

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")
# Neighbouring frames show the same, so so many a second are taken, unless the video is short.
_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_TRAINING_FRAMES = 2, 32, 300


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def frame_name(video: str, number: int) -> str:
    return f"{video}#{number:06d}"


def sampled_frames(path: Path, most: float = math.inf) -> Iterator[tuple[int, Image.Image]]:
    """Evenly spaced and upright, each with its number."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")
    cv2, taken = opencv(), 0
    try:
        # Given a stream, the decoder cannot follow a name or a playlist to anywhere else.
        with path.open("rb") as stream:
            video = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, [])
            try:
                video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
                step = max(video.get(cv2.CAP_PROP_FPS) / _FRAMES_A_SECOND, 1)
                if (frames := video.get(cv2.CAP_PROP_FRAME_COUNT)) > 0:
                    step = max(min(step, frames / _FEWEST_FRAMES), frames / most, 1)
                for number in count():
                    if taken >= most or not video.grab():
                        break
                    if number >= taken * step and (frame := video.retrieve()[1]) is not None:
                        taken += 1
                        yield number, Image.fromarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            finally:
                video.release()
    except OSError as error:
        raise UnreadableImageError(f"Cannot read {path}: {error.strerror}. Check it.") from None
    if not taken:
        raise UnreadableImageError(
            f"Cannot read {path}: it is damaged, or OpenCV lacks its codec. Save it as H.264."
        )


def cached_frames(path: Path) -> dict[int, Path]:
    """The files of the frames to train on. They are kept by what the video holds."""
    try:
        with path.open("rb") as stream:
            folder = (
                cache_folder() / "frames" / hashlib.file_digest(stream, "sha256").hexdigest()[:24]
            )
    except OSError as error:
        raise UnreadableImageError(f"Cannot read {path}: {error.strerror}. Check it.") from None
    listed = read_json(index) if (index := folder / "frames.json").exists() else []
    files = {number: folder / f"{number}.jpg" for number in listed}
    if files and all(map(Path.exists, files.values())):
        return files
    files = {}
    for number, frame in sampled_frames(path, _MOST_TRAINING_FRAMES):
        frame.save(content := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        write_atomic(files.setdefault(number, folder / f"{number}.jpg"), content.getvalue())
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
