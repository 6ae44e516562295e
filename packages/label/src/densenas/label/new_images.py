"""Which unlabelled images may join the labelled ones without leakage."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from densenas.data.files.stores import DIGEST
from densenas.data.readers.groups import group_digest, group_in_path
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import copies_in
from densenas.data.sets.leakage import Seen
from densenas.label.frames import Frame, images_of

_UNKNOWN_GROUPS = (
    "The unlabelled images have no column of groups, so other shots of the test images' parts are "
    "only found if they are near duplicates. Keep such shots out of them, or name the groups with "
    "--group-pattern."
)


def new_to(own: Data, frames: Sequence[Frame], source: Path) -> tuple[list[Frame], list[str]]:
    """Those of the frames, and what to say of the rest. `source` is the folder that they lie in."""
    images, tested = images_of(frames), Seen.of(own.test)
    numbers = copies_in(own.train, images)
    labelled = np.isin(numbers[len(own.train) :], numbers[: len(own.train)])
    leaks = tested.knows(images)
    if pattern := own.reading.group_pattern:
        paths = (Path(frames[n].path).as_posix() for n in images.indices)
        names = (path.removeprefix(f"{source.as_posix()}/") for path in paths)
        groups = np.array([group_digest(group_in_path(pattern, name)) for name in names], DIGEST)
        leaks |= np.isin(groups, tested.groups)
    notice = (
        f"{labelled.sum():,} images have your own labels already. {(leaks & ~labelled).sum():,} "
        "are left out as copies, near duplicates or other shots of test images."
    )
    notices = [notice] * bool((labelled | leaks).any())
    notices += [_UNKNOWN_GROUPS] * bool(own.reading.group_column)
    return [frames[n] for n in images.indices[~(labelled | leaks)]], notices
