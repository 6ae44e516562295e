"""A stage's place in a run folder: what it was started with, and whether it may go on."""

import math
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import Interpolation, TrainingSet
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.files import read_json
from densenas.core.storage.records import Document, added, what_changed
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.data.released_splits import load_recorded
from densenas.data.sets.dataset import Data, DataRecord
from densenas.data.sources import load_data, with_groups_like
from densenas.train.engine.recipe import TIME_LIMIT, Recipe


class Plan(Document):
    """`total_steps` is settled once, when the stage first starts.

    `wanted_steps` is what it would be without a time limit. `trial` says how the augmentation was
    decided, if a trial did that. Earlier releases stored no `interpolation`, and used Pillow's.
    `command` is the command line that began it. `even_channels` is as for `preprocessing_for`.
    `validation` marks the training images that the stage held out.
    """

    data: DataRecord
    total_steps: int = 0
    software: dict[str, str] = Field(default_factory=dict)
    wanted_steps: int | None = added(None)
    trial: str | None = added(None)
    interpolation: Interpolation | None = added(None)
    command: str | None = added(None)
    even_channels: bool = added(False)
    validation: str | None = added(None)

    @property
    def cut_short(self) -> bool:
        return self.total_steps < (self.wanted_steps or math.inf)

    def resizes_with(self, donor: Model | None) -> Interpolation:
        return self.interpolation or (donor.preprocessing.interpolation if donor else "bilinear")


class _AnyRecipe(Recipe):
    model_config = ConfigDict(extra="ignore")


class SearchedWith(Plan):
    """As much of a search's plan as the training of its networks needs."""

    FORMAT: ClassVar[str] = "densenas-search-settings"
    model_config = ConfigDict(extra="ignore")

    space: AnySpace
    settings: _AnyRecipe


P = TypeVar("P", bound=Plan)


def data_records(*runs: RunFolder | None, ignoring: Path | None = None) -> list[DataRecord]:
    """What each run says about the data that it was trained on, and then searched on."""
    paths = {p: run for run in runs if run for p in (run.train_settings, run.search_settings)}
    kept = [path for path in paths if not (ignoring and path.resolve() == ignoring.resolve())]
    plans = [(path, read_json(path)) for path in kept if path.exists()]
    return [
        DataRecord.parse(plan.get("data"), str(path)).in_run(paths[path].labels)
        for path, plan in plans
        if isinstance(plan, dict)
    ]


def data_for(
    run: RunFolder | None, given: StrPath | Data | None, trained: TrainingSet | None = None
) -> Data:
    """By default the run's own. Those are read as the run read them, even when they are named.

    Other images get their groups as the `trained` ones did.
    """
    if isinstance(given, Data):
        return with_groups_like(given, trained)
    path = given and str(Path(given).expanduser().resolve())
    for record in data_records(run):
        if record.source and path in (None, record.source):
            return load_recorded(record)
    if given is None:
        raise DensenasError("No data is named. Give --data, for instance --data sample.")
    return with_groups_like(load_data(given), trained)


def set_aside(run: RunFolder, moved: Iterable[Path], copied: Iterable[Path]) -> RunFolder:
    """Makes room for a stage to start again with more time. Its first result is not lost."""
    folder = next(path for n in count(1) if not (path := run.path / f"earlier-{n}").exists())
    folder.mkdir()
    for path in filter(Path.exists, copied):
        shutil.copy(path, folder)
    for path in filter(Path.exists, moved):
        if path.parent == run.path:
            path.rename(folder / path.name)
    log.warning(
        "A time limit cut the first attempt short, and there is more time now, so it starts "
        "again. The first attempt is kept in %s.",
        folder,
    )
    return RunFolder(folder)


def _settings(plan: Plan) -> dict[str, Any]:
    """Those that a continued stage must have. Its schedule's length is stored, so time is none."""
    values = plan.model_dump(exclude={*Plan.model_fields, "keeps_images_back", "subnets"})
    settings = values.pop("settings")
    return {k: v for k, v in settings.items() if k not in (TIME_LIMIT, "usual_length")} | values


def stored_plan(wanted: P, path: Path, products: list[Path]) -> P | None:
    """The one at `path`, if it is the one `wanted`. None if the stage may start afresh."""
    found = next((file for file in products if file.exists()), None)
    if not path.exists():
        if found:
            raise DensenasError(f"{found} exists. Choose another --out, or use --force.")
        return None
    old = type(wanted).load(path)
    found_changes = (
        ("different settings", what_changed(_settings(old), _settings(wanted))),
        ("different images", old.data.changes(wanted.data)),
    )
    changes = ", and with ".join(f"{what}: {how}" for what, how in found_changes if how)
    if changes and found:
        raise DensenasError(
            f"{path.parent}/ was started with {changes}. Repeat the first command, choose another "
            "--out, or start again with --force."
        )
    return (
        None
        if changes or not (found or old.total_steps)
        else old.replace(data=old.data.replace(source=wanted.data.source))
    )
