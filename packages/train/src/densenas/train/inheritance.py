"""What a training takes over from the run that its network comes from."""

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import ModelHeader
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.data.earlier import as_trained, kept_for_fine_tuning, with_earlier_classes
from densenas.data.released_splits import split_as, split_by_position
from densenas.data.sets.dataset import Data, DataRecord
from densenas.data.sources import has_photos
from densenas.train.engine.plans import SearchedWith, data_records
from densenas.train.engine.recipe import IMAGE_SETTINGS, LENGTHS, SETTLED_ONCE, TIME_LIMIT, Recipe
from densenas.train.evaluation.operating_point import checked
from densenas.train.initial_weights import Start
from densenas.train.records import Goal, TrainPlan, TrainSettings
from densenas.train.run import Run
from densenas.train.tasks import task_of

_NEVER_KEPT = {"seed", TIME_LIMIT, "lr_share"}
# At its full rate, a second schedule would first undo what the first has learnt.
_GOING_ON_LR_SHARE = 1 / 3
_DISTILLING = {"frozen_reduction", "feature_weight", "teacher_weight"}
_FINE_TUNING = {*TrainSettings.PRESETS["fine-tune"]}


def recipe_of(run: RunFolder) -> Recipe | None:
    """That of the run's training, or else of its search."""
    if run.train_settings.exists():
        return TrainPlan.load(run.train_settings).settings
    return SearchedWith.load(run.search_settings).settings if run.search_settings.exists() else None


def _kept_names(start: Start, earlier: TrainPlan, given: TrainSettings) -> set[str]:
    """A recipe only suits the kind of start that it was for."""
    optimizer = given.given.get("optimizer", earlier.settings.optimizer)
    if earlier.architecture.finds_boxes != start.source.architecture.finds_boxes:
        return set()
    if (
        bool(earlier.parent) != bool(start.parent)
        or optimizer != earlier.settings.optimizer
        or (earlier.init_sha256 and not start.donor)
    ):
        return {*IMAGE_SETTINGS}
    names = TrainSettings.model_fields.keys() - _NEVER_KEPT
    if start.is_init or given.given.keys() & {*LENGTHS, TIME_LIMIT}:
        names -= LENGTHS  # Other images need another length.
    if start.teacher and not earlier.teacher_identity:
        names -= _DISTILLING
    return names - _FINE_TUNING if start.donor and not earlier.init_sha256 else names


def _frozen_as_in_teacher(start: Start) -> dict[str, int]:
    """First layers that are the teacher's own, and see what it saw, have nothing new to learn."""
    if start.teacher is None:
        return {}
    ours, theirs = start.source.architecture, load_header(start.teacher, ModelHeader).architecture
    counts = {reduction: theirs.layers_down_to(reduction) for reduction in (0, 2, 4, 8)}
    same = [reduction for reduction, n in counts.items() if ours.first(n) == theirs.first(n)]
    return {"frozen_reduction": max(same, default=0)}


def settings_for(
    run: Run, start: Start, begun: TrainPlan | None, given: TrainSettings, names_teacher: bool
) -> TrainSettings:
    """What is not `given` comes from the training that has `begun`, the home, or a preset."""
    # A pretrained network as it came has no recipe, unless a search left it for this training.
    home = start.home if start.tuned or not start.is_init else None
    earlier, names = {}, {*IMAGE_SETTINGS}
    if home and home.train_settings.exists() and home.path.resolve() != run.folder.path.resolve():
        names = _kept_names(start, plan := TrainPlan.load(home.train_settings), given)
        earlier = plan.settings.values_of(names)
    elif home and home.search_settings.exists():
        earlier = SearchedWith.load(home.search_settings).settings.values_of(names)
    if start.donor and start.tuned and names:
        earlier.setdefault("crop_fraction", start.donor.preprocessing.crop_fraction or 0)
    if start.parent:
        preset = "distil" if names_teacher or start.teacher else "pretrained"
    else:
        preset = "fine-tune" if start.is_init else "default"
    settled = {*SETTLED_ONCE, "frozen_reduction", "feature_weight", "lr_share"}
    settled.add("validation_fraction")
    settled |= names | (_FINE_TUNING if start.is_init else set())
    kept = begun.settings.values_of(settled) if begun else None
    if photos := has_photos(run.data):
        earlier |= _frozen_as_in_teacher(start)
    if start.is_its_teacher and not (names_teacher or given.given.keys() & {"lr", "optimizer"}):
        earlier["lr_share"] = _GOING_ON_LR_SHARE
    return given.resolved(kept, earlier, preset, photos, run.ranks.is_one_cpu, run.task.RECIPES)


def goal_for(run: Run, start: Start, given: Goal) -> Goal:
    """What is not `given` comes from the folder's own model, or from the one that it follows."""
    folders = [run.folder] * (not run.force) + [*filter(None, [start.home])]
    stored: list[ModelHeader | Model] = [
        load_header(each.model, ModelHeader) for each in folders if each.model.exists()
    ]
    for model in (*stored, *filter(None, [start.donor])):
        if (point := model.operating_point) and {*model.class_names} & {*run.data.class_names}:
            return checked(given.after(point), run.data)
    if given == Goal() and any(model.operating_point for model in filter(None, [start.donor])):
        log.warning("These images have none of its classes, so --good and --max-missed end here.")
    return checked(given, run.data)


def _split_for(run: Run, start: Start) -> Data:
    """Split and scaled as the network's earlier trainings had it, with a test set new to it."""
    folder, donor = run.folder, start.donor
    records = data_records(
        folder, start.home, ignoring=folder.train_settings if run.force else None
    )
    data = split_as(run.data, records)
    if not (donor and start.tuned):
        return data
    if donor.trained_on is None and data.train.named_groups is None:
        return split_by_position(data)  # As it was, if the donor was trained on these images.
    if data.train.RULES["by_groups"] and donor.preprocessing.pixel_range:
        data = data.scaled_to(donor.preprocessing.pixel_range)
    if any(record.named_groups for record in records) and data.train.named_groups is None:
        log.warning(
            "The earlier images had groups, and these have none. Give --group-column or "
            "--group-pattern, or the test images may show the parts that are trained on."
        )
    return data.with_test_unseen(donor.trained_on)


def data_to_train_on(run: Run, start: Start, begun: TrainPlan | None) -> tuple[Data, DataRecord]:
    """A donor's classes keep their numbers and get images, unless this is another task."""
    record = (data := _split_for(run, start)).record()
    donor = start.donor if start.tuned else None
    same_task = donor and type(task_of(donor.architecture)) is type(run.task)
    known = donor.class_names if donor and same_task else ()
    # A training that has begun keeps the classes that it had.
    data = data.spelt_as((begun.class_names or ()) if begun else known)
    if not {*known} & {*data.class_names} or (begun and begun.class_names is None):
        return data, record
    data = data.with_classes_of(begun.class_names if begun and begun.class_names else known)
    if begun:
        data, earlier = as_trained(data, begun.data)
        return data, record.replace(earlier=earlier, keeps_earlier=begun.data.keeps_earlier)
    homes, earlier = next(iter(data_records(start.home)), None), None
    if donor and start.keeps_images:
        data, earlier = kept_for_fine_tuning(data, homes, donor.trained_on or b"")
    if earlier and not len(data.lacking_classes):
        return data, record.replace(earlier=earlier, keeps_earlier=True)
    data, earlier = with_earlier_classes(data, homes)
    return data, record.replace(earlier=earlier)
