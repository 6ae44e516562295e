"""From the videos in a listing to their frames. Each video is a group."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from densenas.core.progress import Progress
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.files.videos import cached_frames, frame_name, is_video
from densenas.data.readers.reader import Listing, Reader, some

_PARTS_OF_A_LONE_VIDEO = 6


class Frame(NamedTuple):
    file: Path
    video: str
    group: str


def with_frames(root: Path, listing: Listing, reader: Reader) -> tuple[Listing, dict[str, Frame]]:
    """With frames in the place of each video, and those frames by their names."""
    everything = [item for items in listing.values() for item in items]
    if not (videos := [item for item in everything if is_video(item[0])]):
        return listing, {}
    sources, frames = Counter(label for _, label in everything), {}
    names: dict[str, list[str]] = {}
    with Progress("Taking frames from videos", len(videos), "videos") as bar:
        for video, label in videos:
            own = names[video] = []
            try:
                files = cached_frames(root / video)
            except UnreadableImageError as error:
                reader.warnings.append(f"{error} It is left out.")
                continue
            finally:
                bar.update()
            for place, (number, file) in enumerate(files.items()):
                # With its digest, next month's video of the same name is another group.
                group = f"{video} ({file.parent.name[:6]})"
                if sources[label] == 1:
                    group += f", part {1 + _PARTS_OF_A_LONE_VIDEO * place // len(files)}"
                own.append(frame_name(video, number))
                frames[own[-1]] = Frame(file, video, group)
    reader.layout.append(f"{len(frames):,} frames are taken from {len(videos):,} videos.")
    if lone := [label for _, label in videos if sources[label] == 1]:
        reader.warnings.append(
            f"These classes have one video and nothing else: {some(lone)}. It is cut into "
            f"{_PARTS_OF_A_LONE_VIDEO} parts to have some to test on, so the accuracy holds for "
            "those videos alone. Add videos of other parts."
        )
    expanded = {
        split: [(each, label) for name, label in items for each in names.get(name, [name])]
        for split, items in listing.items()
    }
    return expanded, frames
