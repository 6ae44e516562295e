"""Folders of images, one for each class, with or without splits above them."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.data.readers.listing import from_listing
from densenas.data.readers.reader import Reader, composed, some, split_and_rest, split_of
from densenas.data.readers.tree import Folder
from densenas.data.sets.dataset import Data

# Folders beside the splits, or alone in one, that hold images without labels.
_UNLABELLED = "un(known|labell?ed)|pred|infer|sample|example|extra|^(all_?)?(images|imgs|data)$"


class NoLabelsError(DensenasError):
    """The folders give no classes. A sheet or Parquet files may."""


def _unlabelled(folder: Folder) -> bool:
    return bool(re.search(_UNLABELLED, folder.name.lower()))


def _class_folders(split: Folder) -> list[Folder]:
    """An archive may have left the split's name twice."""
    while len(split.children) == 1:
        [only] = split.children
        same_split = split_of(only.name) == split_of(split.name)
        if not (_unlabelled(only) or (same_split and (only.children or only.name == split.name))):
            break
        split = only
    return split.children


def _splits(top: Folder, reader: Reader) -> dict[Folder, str]:
    """Empty if the folders in `top` are classes. Splits' names differ only in that word."""
    named = {folder: split_and_rest(folder.name) for folder in top.children}
    rests = Counter(rest for split, rest in named.values() if split)
    trains = [rest for split, rest in named.values() if split == "train"]
    if reader.settings.no_splits or not trains:
        return {}
    rest = max(trains, key=lambda rest: (rests[rest], -len(rest)))
    splits = {
        f: split
        for f, (split, own) in named.items()
        if split and (own == rest or (f.children and split != "train"))
    }
    others = [folder for folder in top.children if folder not in splits]
    train = next(folder for folder, split in splits.items() if split == "train")
    rivals = [folder for folder in others if not _unlabelled(folder)]
    if len(splits) == 1 and rivals:
        own = {folder.name for folder in train.children}
        if rivals[1:] or len(own) < 2 or rest:
            if own:
                reader.warnings.append(
                    f"'{train.name}' is taken for a class, beside {some(f.name for f in rivals)}. "
                    f"If it holds the training images, give --data {train.path}."
                )
            return {}
    elif others[1:] and not any(folder.children for folder in splits):
        return {}  # Such as bus, test, train and tram.
    if others:
        reader.warnings.append(
            f"The images in {some(f.name for f in others)} are left out, as '{train.name}' is "
            "taken for the training images. If these folders are all classes, give --no-splits."
        )
    return splits


def _cut(nest: str, depth: int) -> str:
    """A nest is the path of an image's folder, from its split."""
    return "/".join(nest.split("/")[:depth])


def _labels(nests: dict[str, set[str]], reader: Reader) -> dict[str, str]:
    """For each nest. A split may keep a class higher or lower than the training images do."""
    depth, by_ends = reader.settings.class_depth, defaultdict(list)
    for nest in nests["train"]:
        by_ends[_cut(nest, 1), nest.rpartition("/")[2]].append(nest)
    labels = {nest: _cut(nest, depth) for each in nests.values() for nest in each}
    known = {labels[nest] for nest in nests["train"]}
    for nest in sorted(nest for nest in labels if labels[nest] not in known):
        if len(same := by_ends[_cut(nest, 1), nest.rpartition("/")[2]]) == 1:
            labels[nest] = labels[same[0]]
            reader.warnings.append(f"'{nest}' is taken for '{same[0]}' of the training images.")
    return labels


def _say_what_lies_deeper(nests: set[str], reader: Reader) -> None:
    depth, found = reader.settings.class_depth, []
    count = len({_cut(nest, depth) for nest in nests})
    for deeper in (depth + 1, depth + 2):
        if len(names := sorted({_cut(nest, deeper) for nest in nests})) > count:
            found.append(f"--class-depth {deeper} gives {len(names):,}: {some(names)}")
            count = len(names)
    if found:
        reader.warnings.append(
            f"The classes are the folders at depth {depth}, and more lie below them. "
            f"{'; '.join(found)}."
        )


def _say_what_is_left_out(level: Folder, reader: Reader) -> None:
    for kind, loose in (("images", level.entries.images), ("videos", level.entries.videos)):
        if loose:
            reader.warnings.append(
                f"{len(loose):,} {kind} lie in {level.path} itself, outside any class, and are "
                "left out."
            )
    for folder in level.entries.folders:
        if folder not in level.children:
            files = (name for each in folder.walk() for name in each.entries.others)
            kinds = sorted({Path(name).suffix.lower() or name for name in files})
            held = f"only files of the kinds {some(kinds)}" if kinds else "no images"
            reader.warnings.append(f"{folder.path} holds {held}, and is no class.")


def read_folders(root: Folder, reader: Reader) -> Data:
    chain = root.wrappers()
    # A lone split stays part of the images' names, which stored runs know them by.
    top = chain[-1]
    if top.parent and split_and_rest(top.name) == ("train", ()) and not reader.settings.no_splits:
        top = top.parent
    if top is not root:
        reader.layout.append(f"The images are all in {top.path}.")
    splits = _splits(top, reader)
    classes = {f: _class_folders(f) for f in splits} or {top: top.children}
    training = (found for f, found in classes.items() if splits.get(f, "train") == "train")
    if len({one.name for found in training for one in found}) < 2:
        raise NoLabelsError(
            f"{top.path} gives no labels: it does not hold a folder of images for each of two "
            "classes or more. Sort the images into such folders, give a sheet of paths and "
            "labels, or let a model label them with `densenas label`."
        )
    nested: dict[str, list[tuple[str, str]]] = {}
    for folder, found in classes.items():
        if not found:
            reader.warnings.append(f"The images in {folder.path} have no labels, and are left out.")
            continue
        level = found[0].parent or folder
        items = nested.setdefault(splits.get(folder, "train"), [])
        _say_what_is_left_out(level, reader)
        above = len(level.path.relative_to(top.path).parts)
        names = (name for one in found for name in one.images(top.path, with_videos=True))
        items += [(name, composed(name).split("/", above)[-1].rpartition("/")[0]) for name in names]
        items.sort(key=lambda item: composed(item[0]))
    nests = {split: {nest for _, nest in items} for split, items in nested.items()}
    labels = _labels(nests, reader)
    _say_what_lies_deeper(nests["train"], reader)
    listing = {
        split: [(name, labels[nest]) for name, nest in items] for split, items in nested.items()
    }
    roles = ", ".join(f"'{f.name}' as {split}" for f, split in splits.items() if classes[f])
    reader.layout.append(f"Each class is a folder{f', under {roles}' if roles else ''}.")
    return from_listing(top.path, listing, reader)
