"""Choosing the frames of videos that are worth labelling, and finding the images in a folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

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

Sketch = NDArray[np.int16]


class Frame(Record):
    """An image's file. A frame of a video has that video's number, and its time in it."""

    path: str
    video: int | None = None
    time_s: float = 0.0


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


def chosen_frames(videos: Sequence[Path], folder: Path) -> list[Frame]:
    """In the order of their times. They wait in that folder, so that memory does not grow."""
    chooser, held = DiverseFrames(MOST_FRAMES), dict[int, tuple[int, int, Path]]()
    folder.mkdir(parents=True)
    with Progress("Choosing frames", len(videos), "videos") as bar:
        for video, number, frame in _frames_of(videos):
            place, freed = chooser.offer(frame)
            bar.update(video - bar.done)
            if place is not None:
                path = folder / f"{video + 1}-{videos[video].stem[:100]}-{number:07}.jpg"
                frame.save(path, quality=95)
                held[place] = video, number, path
            if freed is not None:
                held.pop(freed)[2].unlink()
    rates = {video: frames_a_second(videos[video]) for video in {v for v, *_ in held.values()}}
    return [
        Frame(path=str(path), video=video, time_s=number / rates[video])
        for video, number, path in sorted(held.values())
    ]
