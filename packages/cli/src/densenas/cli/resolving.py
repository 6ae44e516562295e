"""From flags to the library's arguments."""

import os
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from densenas.core.errors import DensenasError, log
from densenas.core.sources.pretrained.checkpoint import is_checkpoint
from densenas.core.sources.pretrained.class_names import names_in
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.sources.pretrained.hub import is_pretrained
from densenas.core.sources.resolve import home_of
from densenas.core.sources.spaces import load_space
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.files import read_text
from densenas.data.sets.dataset import Data
from densenas.data.sources import fit_space, load_data, preset_for
from densenas.latency.backends import preferred_backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.tables.table import Table

if TYPE_CHECKING:
    from densenas.train.engine.recipe import Recipe

DEFAULT_TABLE = "lut.json"
Flags = dict[str, Any]
R = TypeVar("R", bound="Recipe")


def optional_table(lut: str | None, source: str | None = None) -> Table | None:
    """The table that was named, or else the run's own, or else the one in this folder."""
    if lut:
        return Table.load(lut)
    paths = [*([run.table] if source and (run := home_of(source)) else []), Path(DEFAULT_TABLE)]
    return next((Table.load(path) for path in paths if path.is_file()), None)


def table(lut: str | None, source: str | None = None) -> Table:
    if found := optional_table(lut, source):
        return found
    raise DensenasError(
        f"There is no {DEFAULT_TABLE} here. Make one with `latency build-lut`, or give --lut."
    )


def space(name: str | None, data: str | Data | None, flags: Flags) -> AnySpace:
    """Takes the shape flags out of `flags`. They win over the data, and that over the space."""
    found = load_space(name or "mobile")
    if data is not None:
        found = fit_space(found, images := load_data(data))
        if name is None and (suitable := preset_for(images)) != found.name:
            log.warning("The default space is for large images. These suit --space %s.", suitable)
    return found.adapt(flags.pop("input_size"), flags.pop("channels"), flags.pop("classes"))


def backend(
    flags: Flags, base: Table | None = None, shared: bool = False
) -> tuple[BackendSettings | None, tuple[int, ...]]:
    """Takes the backend flags out of `flags`: None without any, and the further cards."""
    given = {key: flags.pop(key, None) for key in BackendSettings.model_fields}
    given = {key: value for key, value in given.items() if value is not None}
    more: tuple[int, ...] = ()
    if "gpu" in given:
        given["gpu"], more = given["gpu"][0], given["gpu"][1:]
        if more and not shared:
            log.info("Only a table is shared among cards. This uses GPU %d.", given["gpu"])
    if not given:
        return None, ()
    # The table's backend and precision need not exist on another kind of device.
    moved = base is not None and "gpu" in given and not base.conditions.on_gpu
    dropped = {"backend", "layout"} if moved else None
    inherited = base.settings.model_dump(exclude=dropped) if base else {}
    settings = BackendSettings.parse(inherited | given, "Settings")
    kind = preferred_backend(settings)
    if "int8_form" in given and kind.int8_form_for(settings) != settings.int8_form:
        forms = " or ".join(chain(*kind.INT8_FORMS.values()))
        raise DensenasError(
            f"--int8-form goes with --precision int8, and this backend's is {forms}."
        )
    return settings, more


def with_unlabelled(
    source: str | None, data: str | Data | None, unlabelled: str, out: str | None, how: Flags
) -> Data:
    """A training's images, with the new labels in the folder that it writes to."""
    from densenas.label import with_unlabelled
    from densenas.train.engine.plans import data_for
    from densenas.train.initial_weights import find_start

    start, folder = find_start(source, how["init"], how["input_size"], out)
    groups = start.donor.training_set if start.donor else None
    own = data_for(start.source.home or start.home, data, groups)
    flags = {key: how[key] for key in ("teacher", "device", "force")}
    return with_unlabelled(own, unlabelled, folder.labels, **flags)


def taken(flags: Flags, *keys: str) -> Flags:
    """Takes these out of `flags`."""
    return {key: flags.pop(key) for key in keys}


def recipe(kind: type[R], flags: Flags) -> R:
    """The preset, changed by --settings, and then by the other flags."""
    preset, named = flags.pop("preset"), flags.pop("settings") or {}
    given = {key: value for key, value in flags.items() if value is not None}
    return kind.parse({**kind.preset(preset, **given).given, **named, **given}, "--settings")


def target(flags: Flags, with_table: bool) -> tuple[float, float] | None:
    """Takes the two target flags out of `flags`."""
    ms, mmacs = flags.pop("target_ms"), flags.pop("target_mmacs", None)
    if mmacs and with_table:
        raise DensenasError("With a table, give --target-ms. --target-mmacs goes with --macs.")
    if ms and not with_table:
        raise DensenasError("--target-ms needs a table. Give --lut, or use --target-mmacs.")
    found: tuple[float, float] | None = ms or mmacs
    return found


def described_files(paths: list[str], given: dict[str, Flags]) -> list[ModelFile]:
    """`given` has the flags for each kind of file. Without one of that kind, they fit the other."""
    kinds = {
        "onnx": [path for path in paths if ModelFile(path=path).is_onnx],
        "checkpoint": [path for path in paths if is_checkpoint(Path(path)) or is_pretrained(path)],
    }
    fields: dict[str, Flags] = {}
    for kind, flags in given.items():
        if not (flags := {key: value for key, value in flags.items() if value is not None}):
            continue
        if names := flags.get("classes"):
            # `Path.is_file` fails on a list that is too long for a file's name.
            is_list = "," in names and not os.path.isfile(names)  # noqa: PTH113
            flags["classes"] = names_in(names if is_list else read_text(names))
            if not flags["classes"]:
                raise DensenasError(f"{names} holds no class names. Write one on each line.")
        if not (files := kinds[kind] or [*chain(*kinds.values())]):
            raise DensenasError(
                f"The --{kind} flags describe someone else's ONNX file or checkpoint, and none is "
                "given. Check the path."
            )
        fields |= {path: fields.get(path, {}) | flags for path in files}
    return [ModelFile.parse({"path": path, **flags}, path) for path, flags in fields.items()]
