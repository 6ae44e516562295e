"""What `--data` names, and the shape that it gives a space."""

import shlex
from dataclasses import replace
from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.sources.model_header import TrainingSet
from densenas.core.spaces.dense import SMALL_PX
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.writing import StrPath
from densenas.data.files.videos import is_video
from densenas.data.readers.benchmark_files import holds_cifar, holds_idx, read_cifar, read_idx
from densenas.data.readers.boxes import FILE_SUFFIXES, NAMES, boxes_in, boxes_of
from densenas.data.readers.boxes.listing import read_boxes
from densenas.data.readers.folders import NoLabelsError, read_folders
from densenas.data.readers.impulse import INFO, info_files, read_impulse
from densenas.data.readers.named import NAMED
from densenas.data.readers.npz import read_npz
from densenas.data.readers.parquet import parquet_files, read_parquet
from densenas.data.readers.reader import Reader, class_called, some
from densenas.data.readers.sheets import LIST_SUFFIXES, find_sheets, read_lists, sheets_in
from densenas.data.readers.tree import Folder
from densenas.data.sets.dataset import Data, together
from densenas.data.sets.images import usual_size
from densenas.data.sets.settings import ReadingSettings


def load_data(source: StrPath | Data, reading: ReadingSettings | None = None) -> Data:
    """Find labelled images, and split them into training and test images. Warnings are logged.

    `source` is a known name, class folders, a list of paths and labels, Parquet, `.npz`, IDX,
    CIFAR, or an export of boxes. `reading` settles an ambiguous layout. Raises `DensenasError` if
    the data cannot be found or understood.
    """
    if isinstance(source, Data):
        return source
    return read_data(source, reading, as_released=False)


def read_data(source: StrPath, reading: ReadingSettings | None, as_released: bool) -> Data:
    if isinstance(source, str) and source in NAMED:
        return _checked_for_groups(replace(NAMED[source](), source=source), reading)
    path = Path(source).expanduser()
    if not path.exists():
        raise DensenasError(f"No data at '{source}'. Give a path, or one of: {', '.join(NAMED)}.")
    reader = Reader(reading or ReadingSettings(), as_released)
    try:
        data = _checked_for_groups(_read(path, reader), reading)
    finally:
        # What was left out may be the very cause of a refusal.
        for warning in (warnings := tuple(dict.fromkeys(reader.warnings))):
            log.warning("%s", warning)
    return replace(
        data,
        source=str(path.resolve()),
        reading=reader.settings,
        layout=tuple(reader.layout),
        warnings=warnings,
        as_released=as_released,
    )


def with_added(data: Data, labels: StrPath) -> Data:
    """With the images of that folder as further training images."""
    more = read_data(labels, ReadingSettings(exact_labels=data.reading.exact_labels), False)
    more = more.with_classes_of(data.class_names)
    images = (more.unsplit or more.train).of_first_classes(len(data.class_names))
    return replace(
        data,
        train=together(data.train, images),
        test=together(data.test, images.sample(0)),
        unsplit=None,
        labelled_by=data.labelled_by or more.labelled_by,
        added_labels=more.source,
        before_adding=data,
    )


def with_groups_like(data: Data, trained: TrainingSet | None) -> Data:
    """Read again with the column or pattern that gave a model its groups, if they have it."""
    flags = trained.model_dump(include={"group_column", "group_pattern"}) if trained else {}
    if not (data.source and any(flags.values())) or data.reading.names_groups:
        return data
    try:
        grouped = load_data(data.source, data.reading.replace(**flags))
    except DensenasError:
        return data
    if len(grouped.train) + len(grouped.test) != len(data.train) + len(data.test):
        return data  # The column is that of a sheet of other images.
    named = ReadingSettings(**flags).flags
    log.info("Groups are found as for the model's training images, with %s.", shlex.join(named))
    return grouped


def _checked_for_groups(data: Data, reading: ReadingSettings | None) -> Data:
    if reading and reading.names_groups and data.train.named_groups is None:
        raise DensenasError(
            "These images have no paths or columns to take groups from. Remove --group-column and "
            "--group-pattern, or give folders, a sheet or Parquet files."
        )
    return data


def _read(path: Path, reader: Reader) -> Data:
    if holds_cifar(path):
        return read_cifar(path)
    if path.is_dir():
        return read_idx(path) if holds_idx(path) else _read_folder(Folder(path), reader)
    if path.name == INFO:
        return read_impulse(path.parent, [path], reader)
    if sources := reader.settings.labels != "classes" and boxes_of(path, reader):
        return read_boxes(sources)
    if (suffix := path.suffix.lower()) in LIST_SUFFIXES:
        return read_lists(path.parent, {path: "train"}, reader)
    if suffix in FILE_SUFFIXES:
        raise DensenasError(
            f"{path} neither lists images with their boxes, nor leads to any. For labels with a "
            "file for each image, give their folder."
        )
    if suffix == ".parquet":
        return read_parquet([path], reader)
    if suffix == ".npz":
        return read_npz(path, reader)
    if is_video(path.name):
        raise NoLabelsError(
            f"{path} is a video without labels. Give --teacher a model that can label it, or sort "
            "videos into a folder for each class."
        )
    raise DensenasError(
        f"{path} is not a kind of data that can be read. Give a folder (unpack an archive first), "
        "or a .csv (save a spreadsheet as one), .txt, .parquet, .npz, .json, .xml or .yaml file."
    )


def _read_folder(root: Folder, reader: Reader) -> Data:
    wanted = reader.settings.labels
    if not (sources := wanted != "classes" and boxes_in(root, reader)):
        if wanted == "boxes":
            raise DensenasError(f"{root.path} holds no boxes in the format of {NAMES}. Check it.")
        return _read_classes(root, reader)
    if wanted or sources[0].has_own_layout:
        return read_boxes(sources)
    try:
        classified = _read_classes(root, Reader(reader.settings, reader.as_released))
    except DensenasError:
        return read_boxes(sources)
    if reader.as_released:
        return classified
    # The folders that a file of boxes lists are cameras or days, unless they name its classes.
    if sources[0].LISTS_IMAGES:
        boxes = read_boxes(sources)
        if not any(class_called(name, boxes.class_names) for name in classified.class_names):
            return boxes
    raise DensenasError(
        f"The images in {root.path} have boxes in {sources[0].NAME}'s format, and they also have "
        f"the classes {some(classified.class_names)}. Give --labels boxes or --labels classes."
    )


def _read_classes(root: Folder, reader: Reader) -> Data:
    """Class folders win over sheets and Parquet files, unless a sheet's column is asked for."""
    settings, wrappers = reader.settings, root.wrappers()
    try:
        if settings.label_column or settings.split_column or settings.group_column:
            raise NoLabelsError(f"{root.path} holds no sheet to take that column from. Name one.")
        data = read_folders(root, reader)
    except NoLabelsError:
        if infos := info_files(root):
            return read_impulse(root.path, infos, reader)
        for folder in wrappers if root.children or root.entries.images else ():
            if sheets := find_sheets(folder, reader):
                return read_lists(folder.path, sheets, reader)
        if files := parquet_files(root):
            return read_parquet(files, reader)
        if sheets := find_sheets(root, reader):  # Its images lie elsewhere.
            return read_lists(root.path, sheets, reader)
        raise
    finally:
        if root.dangling:
            reader.warnings.append(f"These links lead nowhere: {some(sorted(root.dangling))}.")
    if unused := [sheet for folder in wrappers for sheet in sheets_in(folder)]:
        reader.warnings.append(
            f"The labels are the folders' names. To take them from {some(unused)}, give that as "
            "--data."
        )
    return data


def fit_space(space: AnySpace, data: Data) -> AnySpace:
    """The space with the data's classes, channels and kind of labels.

    It takes the images' size if that is uniform and small.
    Otherwise the square input of a preset or a pretrained space takes the images' proportions.
    """
    sizes, modes = zip(*(((i.height, i.width), i.mode) for i in data.train.probe()), strict=True)
    uniform = len(set(sizes)) == 1
    frame = sizes[0] if uniform else usual_size(data.train)
    sized = space.for_images(frame, uniform, {*modes} == {"L"}, data.train.usual_sides_px)
    fitted = data.train.fitted(sized)
    return fitted.adapt(classes=len(data.class_names))


def has_photos(data: Data) -> bool:
    """Whether the images are larger than thumbnails."""
    return any(max(image.size) > SMALL_PX for image in data.train.probe())


def preset_for(data: Data) -> str:
    """The one that suits these images and their labels."""
    return data.train.PRESET if has_photos(data) else "small"
