"""What `--data` names, and the shape that it gives a space."""

from dataclasses import replace
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.files import StrPath
from densenas.core.parent_space import ParentSpace
from densenas.core.space import AnySpace
from densenas.search.data.images import Data
from densenas.search.data.readers.cifar import holds_cifar, read_cifar
from densenas.search.data.readers.folders import read_folders
from densenas.search.data.readers.idx import holds_idx, read_idx
from densenas.search.data.readers.lists import LIST_SUFFIXES, read_list
from densenas.search.data.readers.named import NAMED
from densenas.search.data.readers.npz import read_npz
from densenas.search.data.readers.parquet import parquet_files, read_parquet

_SMALL_PX = 64


def load_data(source: StrPath | Data) -> Data:
    """Find labelled images, and split them into training and test images.

    Args:
        source: A known name, class folders, a list of paths and labels, Parquet, `.npz`, IDX or
            CIFAR.

    Returns:
        The data. Images are decoded only when they are needed.

    Raises:
        DensenasError: The data cannot be found or understood.
    """
    if isinstance(source, Data):
        return source
    if isinstance(source, str) and source in NAMED:
        return replace(NAMED[source](), source=source)
    path = Path(source).expanduser()
    if not path.exists():
        raise DensenasError(f"No data at '{source}'. Give a path, or one of: {', '.join(NAMED)}.")
    return replace(_read(path), source=str(path.resolve()))


def _read(path: Path) -> Data:
    if holds_cifar(path):
        return read_cifar(path)
    if files := parquet_files(path):
        return read_parquet(files)
    if path.is_dir():
        return read_idx(path) if holds_idx(path) else read_folders(path)
    if path.suffix.lower() in LIST_SUFFIXES:
        return read_list(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    raise DensenasError(
        f"{path} is not a kind of data that can be read. Give a folder, or a .csv (save a "
        "spreadsheet as one), .txt, .parquet or .npz file."
    )


def fit_space(space: AnySpace, data: Data) -> AnySpace:
    """Adapt a space to images.

    Args:
        space: The space.
        data: The images.

    Returns:
        The space with the data's classes and channels, and its size if that is uniform and small.
    """
    if isinstance(space, ParentSpace):
        return space.adapt(classes=len(data.class_names))
    sizes, modes = zip(*(((i.height, i.width), i.mode) for i in data.train.probe()), strict=True)
    keep = len(set(sizes)) == 1 and max(sizes[0]) <= max(_SMALL_PX, *space.input_size)
    channels = 1 if set(modes) == {"L"} else 3
    return space.adapt(sizes[0] if keep else None, channels, len(data.class_names))


def suitable_space(data: Data) -> str:
    """The preset for images of this size."""
    small = all(max(image.size) <= _SMALL_PX for image in data.train.probe())
    return "small" if small else "mobile"
