"""The folder that labels are made in, and what lets that work continue after a kill."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import ClassVar

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.storage.files import exclusive, short_hash
from densenas.core.storage.records import Document
from densenas.data.files.stores import FileStore
from densenas.data.files.videos import is_video
from densenas.label.files import LabelledFrame
from densenas.label.frames import Frame, chosen_frames


class Labels(Document):
    """What was written to the folder `path`, which serves as `--data`.

    `counts` has each class's boxes or images, and `left_out` counts the images without a label.
    """

    FORMAT: ClassVar[str] = "densenas-labels"

    path: str
    teacher: str | None = None
    images: int = 0
    test_images: int = 0
    counts: dict[str, int] = {}  # noqa: RUF012
    left_out: int = 0
    notices: tuple[str, ...] = ()


class _Progress(Document):
    """`asked` is a hash of the files and of whatever labels them."""

    FORMAT: ClassVar[str] = "densenas-labelling"

    asked: str
    frames: tuple[Frame, ...] | None = None
    result: Labels | None = None


class LabelFolder:
    """Its own files are hidden, so that no reader takes them for labels."""

    def __init__(self, path: Path, files: Sequence[Path], asked: str) -> None:
        self.path, self.answers = path.resolve(), path / ".answers.jsonl"
        self._frames = self.path / ".frames"
        # The folder may lie among the images.
        self._files = [file.absolute() for file in files if self.path not in file.resolve().parents]
        store = FileStore(Path(), [*map(str, self._files)])
        contents = store.digests(np.arange(len(self._files))).tobytes().hex()
        self._state, self._file = (
            _Progress(asked=short_hash(asked + contents)),
            path / ".state.json",
        )

    @contextmanager
    def held(self, force: bool) -> Iterator[Labels | None]:
        """Gives the result if it is there already. Other labels are set aside, with `force`."""
        with exclusive(self._file):
            stored = _Progress.load(self._file) if self._file.exists() else None
            if stored and stored.asked == self._state.asked:
                self._state = stored
            elif others := [each for each in self.path.iterdir() if each.name[0] != "."]:
                self._set_aside(others, force and stored is not None)
            else:
                self.answers.unlink(missing_ok=True)
            self._state.save(self._file)
            yield self._state.result and self._state.result.replace(path=str(self.path))

    def _set_aside(self, paths: Sequence[Path], may: bool) -> None:
        """Someone may have corrected them."""
        if not may:
            fix = ", or use --force" * self._file.exists()
            raise DensenasError(f"{self.path} holds other files. Choose another --out{fix}.")
        kept = Path(mkdtemp(prefix=".earlier-", dir=self.path))
        for path in filter(Path.exists, (*paths, self.answers)):
            path.rename(kept / path.name)
        log.warning("The earlier labels were moved to %s.", kept)

    def frames(self) -> list[Frame]:
        """The images, and those frames of the videos that differ."""
        videos = [file for file in self._files if is_video(file.name)]
        if self._state.frames is None:
            shutil.rmtree(self._frames, ignore_errors=True)  # What a kill has left.
            chosen = chosen_frames(videos, self._frames) if videos else []
            names = [each.replace(path=Path(each.path).name) for each in chosen]
            self._state = self._state.replace(frames=names)
            self._state.save(self._file)
        images = (Frame(path=str(file)) for file in self._files if not is_video(file.name))
        frames = (f.replace(path=str(self._frames / f.path)) for f in self._state.frames or ())
        return [*images, *frames]

    def summary(self, frames: Sequence[LabelledFrame], left_out: int, teacher: str) -> Labels:
        return Labels(
            path=str(self.path),
            teacher=teacher,
            images=len(frames),
            test_images=sum(one.split == "test" for one in frames),
            counts=dict(Counter(each.label for one in frames for each in one.found).most_common()),
            left_out=left_out,
        )

    def finished(self, result: Labels) -> Labels:
        self._state.replace(result=result).save(self._file)
        self.answers.unlink(missing_ok=True)
        shutil.rmtree(self._frames, ignore_errors=True)
        return result
