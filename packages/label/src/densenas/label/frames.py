"""Choosing the frames of videos that are worth labelling, and finding the images in a folder."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import DensenasError, log
from densenas.core.progress import Progress
from densenas.core.resize import opencv
from densenas.core.storage.records import Record
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.files.stores import FileStore
from densenas.data.files.videos import CutOffError, frames_a_second, is_video, sampled_frames
from densenas.data.readers.reader import some
from densenas.data.readers.tree import IMAGE_SUFFIXES, Folder
from densenas.data.sets.images import Images

MOST_FRAMES, MOST_IMAGES = 1000, 200_000
_SKETCH_SIZE, _SKETCH_BLUR_PX = (48, 36), 3
# Frames that differ nowhere by more grey levels than this show the same.
_NOISE_LEVELS = 6
# The last frames are for testing. So many seconds before them, or that share, are left out.
_TEST_SHARE, _GAP_S, _MOST_GAP_SHARE = 0.15, 2.0, 0.05

Sketch = NDArray[np.int16]


class Frame(Record):
    """An image's file. Only the frames of videos have a `split`."""

    path: str
    split: Literal["train", "test"] | None = None


def files_in(source: Path) -> list[Path]:
    """The images and the videos that it is, or holds."""
    if source.is_dir():
        found = [source / name for name in sorted(Folder(source).images(source, with_videos=True))]
    elif source.exists():
        found = [source] * (is_video(source.name) or source.name.lower().endswith(IMAGE_SUFFIXES))
    else:
        raise DensenasError(f"Nothing at '{source}'. Check the path.")
    if not found:
        raise DensenasError(f"{source} is no image and no video, and holds none. Check the path.")
    if len(found) > MOST_IMAGES:
        raise DensenasError(f"{source} is over the limit of {MOST_IMAGES:,} files. Give fewer.")
    return found


def images_of(frames: Sequence[Frame]) -> Images:
    """Those that can be read, as one class. Their `indices` are places among the `frames`."""
    every = Images.of(FileStore(Path(), [frame.path for frame in frames]), [0] * len(frames))
    readable = every.survey["size"][:, 0] > 0
    if not readable.all():
        unread = some(frames[number].path for number in np.flatnonzero(~readable).tolist())
        if not readable.any():
            raise DensenasError(f"None of the images can be read: {unread}. Check them.")
        log.warning("These images cannot be read, and are left out: %s.", unread)
    return every.where(readable)


def _sketch(frame: Image.Image) -> Sketch:
    """Without its broad shading, which a cloud changes."""
    cv2 = opencv()
    small = np.float32(cv2.resize(np.asarray(frame), _SKETCH_SIZE, interpolation=cv2.INTER_AREA))
    return np.asarray(small - cv2.GaussianBlur(small, (0, 0), _SKETCH_BLUR_PX), np.int16).ravel()


class DiverseFrames:
    """Holds at most so many frames of a stream. To make room, one of the two most alike goes.

    Two frames are as far apart as where they differ most, so a small and rare object counts.
    """

    def __init__(self, most: int) -> None:
        self._sketches = np.zeros((most + 1, 3 * np.prod(_SKETCH_SIZE)), np.int16)
        self._apart = np.full((most + 1, most + 1), np.inf, np.float32)
        self._held = np.zeros(most + 1, bool)

    def offer(self, frame: Image.Image) -> tuple[int | None, int | None]:
        """The place that it takes, unless it is not worth one, and any place that is given up."""
        sketch, place = _sketch(frame), int(self._held.argmin())
        apart = np.full(len(self._held), np.inf, np.float32)
        apart[self._held] = np.abs(self._sketches[self._held] - sketch).max(1, initial=0)
        is_full = self._held.sum() == len(self._held) - 1
        if apart.min() <= max(_NOISE_LEVELS, self._apart.min() if is_full else 0):
            return None, None
        self._sketches[place], self._held[place] = sketch, True
        self._apart[place], self._apart[:, place] = apart, apart
        if not is_full:
            return place, None
        freed = int(self._apart.min(1).argmin())
        self._held[freed], self._apart[freed], self._apart[:, freed] = False, np.inf, np.inf
        return place, freed


def _frames_of(videos: Sequence[Path]) -> Iterator[tuple[int, int, Image.Image]]:
    """Each with its video's number and its own. A short video gives all of its frames."""
    for video, path in enumerate(videos):
        try:
            frames = sampled_frames(path, fewest=max(32, 2 * MOST_FRAMES // len(videos)))
            yield from ((video, number, frame) for number, frame in frames)
        except CutOffError as error:
            log.warning("%s Until then, its sound frames are used.", error)
        except UnreadableImageError as error:
            if len(videos) == 1:
                raise
            log.warning("%s It is left out.", error)


def _chosen(videos: Sequence[Path], folder: Path) -> dict[tuple[int, int], Path]:
    """Frames wait in files, so that memory does not grow with the videos."""
    chooser, held = DiverseFrames(MOST_FRAMES), dict[int, tuple[tuple[int, int], Path]]()
    with Progress("Choosing frames", len(videos), "videos") as bar:
        for video, number, frame in _frames_of(videos):
            place, freed = chooser.offer(frame)
            bar.update(video - bar.done)
            if place is not None:
                path = folder / f"{video + 1}-{videos[video].stem[:100]}-{number:07}.jpg"
                frame.save(content := io.BytesIO(), "JPEG", quality=95)
                path.write_bytes(content.getvalue())
                held[place] = (video, number), path
            if freed is not None:
                held.pop(freed)[1].unlink()
    return dict(sorted(held.values()))


def chosen_frames(videos: Sequence[Path], folder: Path, for_testing: bool) -> list[Frame]:
    """Written to `train` and `test` in that folder. Those `for_testing` come last in time."""
    for split in ("train", "test")[: 1 + for_testing]:
        (folder / split).mkdir(parents=True, exist_ok=True)
    chosen = _chosen(videos, folder / "train")
    times, count = [*chosen], int(_TEST_SHARE * len(chosen)) * for_testing
    trained, tested = times[: len(times) - count], times[len(times) - count :]
    if tested:
        video, first = tested[0]
        gap = min(_GAP_S * frames_a_second(videos[video]), _MOST_GAP_SHARE * first)
        while trained and trained[-1] >= (video, first - gap):
            chosen[trained.pop()].unlink()
    moved = (chosen[at].rename(folder / "test" / chosen[at].name) for at in tested)
    return [
        *(Frame(path=str(chosen[at]), split="train") for at in trained),
        *(Frame(path=str(path), split="test") for path in moved),
    ]
