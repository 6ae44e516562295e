"""What a training takes over from the run that its network comes from."""

from densenas.core.errors import log
from densenas.core.storage.run_folder import RunFolder
from densenas.search.data.dataset import Data
from densenas.search.data.loading import suitable_space
from densenas.search.engine.recipe import IMAGE_SETTINGS, Recipe
from densenas.search.engine.stages import data_records
from densenas.search.supernet.records import SearchPlan
from densenas.search.training.records import TrainPlan
from densenas.search.training.settings import TrainSettings
from densenas.search.training.start import Start

_LENGTH = {"epochs", "steps"}
_NEVER_KEPT = {"seed", "max_minutes"}
_FINE_TUNING = {*TrainSettings.PRESETS["fine-tune"]}


def recipe_of(run: RunFolder) -> Recipe | None:
    """That of the run's training, or else of its search."""
    if run.train_settings.exists():
        return TrainPlan.load(run.train_settings).settings
    return SearchPlan.load(run.search_settings).settings if run.search_settings.exists() else None


def _kept_names(start: Start, earlier: TrainPlan, given: TrainSettings, init: bool) -> set[str]:
    """A recipe only suits the kind of start that it was for."""
    optimizer = given.given.get("optimizer", earlier.settings.optimizer)
    if (
        bool(earlier.parent) != bool(start.parent)
        or optimizer != earlier.settings.optimizer
        or (earlier.init_sha256 and not start.donor)
    ):
        return {*IMAGE_SETTINGS}
    names = TrainSettings.model_fields.keys() - _NEVER_KEPT
    if init or given.given.keys() & {*_LENGTH, "max_minutes"}:
        names -= _LENGTH  # Other images need another length.
    return names - _FINE_TUNING if start.donor and not earlier.init_sha256 else names


def settings_for(
    start: Start,
    run: RunFolder,
    begun: TrainPlan | None,
    given: TrainSettings,
    data: Data,
    *,
    init: bool,
    taught: bool,
) -> TrainSettings:
    """What is not `given` comes from the training that has `begun`, the home, or a preset."""
    # A pretrained network as it came has no recipe, unless a search left it for this training.
    home = start.home if start.tuned or not init else None
    earlier: Recipe | None = None
    names = {*IMAGE_SETTINGS}
    if home and home.train_settings.exists() and home.path.resolve() != run.path.resolve():
        earlier = (plan := TrainPlan.load(home.train_settings)).settings
        names = _kept_names(start, plan, given, init)
    elif home and home.search_settings.exists():
        earlier = SearchPlan.load(home.search_settings).settings
    if begun:
        given = given.continuing(begun.settings, names | (_FINE_TUNING if init else set()))
    settings = given.keeping(earlier, names) if earlier else given
    if start.donor and start.tuned and settings.crop_fraction is None:
        settings = settings.replace(crop_fraction=start.donor.preprocessing.crop_fraction or 0)
    if start.parent:
        preset = "distil" if taught else "pretrained"
        return settings.based_on(preset, suitable_space(data) != "small")
    return TrainSettings.preset("fine-tune").replace(**settings.given) if init else settings


def split_for(start: Start, run: RunFolder, data: Data, force: bool) -> Data:
    """Split and scaled as the network's earlier trainings had it, with a test set new to it."""
    donor = start.donor
    records = data_records(run, start.home, ignoring=run.train_settings if force else None)
    data = data.split_as(records)
    if not (donor and start.tuned):
        return data
    if donor.trained_on is None and data.train.named_groups is None:
        return data.split_by_position()  # As it was, if the donor was trained on these images.
    if data.by_groups and donor.preprocessing.pixel_range:
        data = data.scaled_to(donor.preprocessing.pixel_range)
    if any(record.named_groups for record in records) and data.train.named_groups is None:
        log.warning(
            "The earlier images had groups, and these have none. Give --group-column or "
            "--group-pattern, or the test images may show the parts that are trained on."
        )
    return data.with_test_unseen(donor.trained_on)


def with_donors_classes(start: Start, data: Data) -> Data:
    """A model's classes keep their numbers, unless the images are of another task altogether."""
    known = start.donor.class_names if start.donor and start.tuned else ()
    if not {*known} & {*data.class_names}:
        return data
    return data.with_classes_of(known)
