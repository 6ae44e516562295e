"""The top of the report: what the result is worth, in plain words."""

import os
from collections.abc import Iterator
from itertools import starmap

from densenas.core.errors import log
from densenas.core.graphs.quantization import overflow_notice
from densenas.core.progress import ms_text
from densenas.core.storage.writing import StrPath
from densenas.data.readers.reader import some
from densenas.data.sets.leakage import left_out_notice, near_duplicates_warning
from densenas.data.sets.validation import TELLING_GROUPS
from densenas.export import Export
from densenas.latency.measuring.measurement import predicted_only
from densenas.pipeline.report.contents import RunContents
from densenas.search import TrainResult
from densenas.train.evaluation.test_images import foreign_warning
from densenas.train.records import TrainPlan
from densenas.train.tasks import task_of
from densenas.train.tasks.results import Trained

_HANDFUL = 10
_WIDE_INTERVAL = 10.0
_SHORT_SHARE = 0.7
_MANY_FALSE_ALARMS, _FORGOTTEN_POINTS = 10.0, 2.0
# After pruning, only the search's validation images are new to the teacher.
_HELD_FOR_A_PROMISE = 0.15
_MUCH_LEAKAGE_SHARE = 0.05
_BASELINES = {
    "parent": "Fine-tuning the whole pretrained network at {size} pixels",
    "distilled-parent": "The same with distillation",
    "mobilenet-v2": "The best MobileNetV2 of about this latency",
}


def verdict(contents: RunContents) -> tuple[str, str, str]:
    """A headline, whether it is good news, bad news or neither, and what to do next."""
    if contents.architecture is None:
        return "The search is unfinished.", "open", "Run the same command again to continue it."
    search, table, target = contents.search, contents.table, contents.target
    if search and search.target and table is None:
        if contents.architecture.macs > 1e6 * search.target:
            return "The budget in MACs is not met.", "bad", "Search with the data's own --classes."
        return "The budget in MACs is met.", "good", ""
    measurement = contents.measurement or (predicted_only(table, None) if table else None)
    if target is None or measurement is None:
        return "No budget was set.", "open", ""
    result = measurement.judged(target, table)
    kind = {"met": "good", "not met": "bad"}.get(result.budget or "", "open")
    return f"The budget is {result.budget}.", kind, result.budget_note or ""


def inspection_verdict(contents: RunContents) -> tuple[str, str] | None:
    """A second headline, on misses and false alarms, and whether it is good news."""
    if not (contents.train and (found := contents.train.inspection)):
        return None
    missed, alarms = found.shipped.missed_percent, found.shipped.false_alarm_percent
    wanted, said = found.operating_point.max_missed_percent, []
    rates = {"of the defects are missed": missed, "of the good parts are rejected": alarms}
    if wanted:
        said.append(f"The limit of {wanted:g}% missed is {found.verdict}.")
    shown = [f"{rate:.1f}% {what}" for what, rate in rates.items() if rate is not None]
    said.append(f"{', and '.join(shown)}.")
    if found.verdict == "not met" or (alarms or 0) > _MANY_FALSE_ALARMS:
        return " ".join(said), "bad"
    return " ".join(said), "good" if found.verdict == "met" and alarms is not None else "open"


def baseline(contents: RunContents) -> str:
    if contents.comparison is None:
        searched = bool(contents.search and contents.distribution)
        return "No baseline has been trained. `search compare` trains one." * searched
    found, *others = contents.comparison.contenders
    said = []
    for kind, name in _BASELINES.items():
        if rivals := [one for one in others if one.kind == kind]:
            best = max(rivals, key=lambda one: one.score.percent)
            size = "{}×{}".format(*best.architecture.input_size)
            speed = f" in {ms_text(best.measured_ms)}" if best.measured_ms else ""
            said.append(f"{name.format(size=size)} reached {best.score.percent:.1f}%{speed}.")
    return " ".join(
        [*said, f"In that comparison, this network reached {found.score.percent:.1f}%."]
    )


def others(contents: RunContents) -> str:
    """What the teacher and the user's own model reached."""

    def reached(name: str, percent: float, size: tuple[int, int], ms: float | None) -> str:
        speed = f", in {ms_text(ms)}" if ms else ""
        return f"{name} gets {percent:.1f}% at {size[0]}×{size[1]} pixels{speed}."

    train, rival, timing, said = contents.train, contents.rival, contents.teacher_timing, []
    if train and train.teacher_input_size and (percent := train.beside.teacher) is not None:
        ms = timing.measured_ms if timing else None
        said.append(reached("Its teacher", percent, train.teacher_input_size, ms))
    if train and (before := train.beside.init) is not None:
        said.append(f"Before this fine-tuning, the model got {before:.1f}% on the same images.")
    for one in train.by_set if train else ():
        was = "" if one.before_percent is None else f", where it got {one.before_percent:.1f}%"
        said.append(
            f"On the {one.images:,} {one.name} test images, it gets {one.percent:.1f}%{was}."
        )
    if contents.train_plan and (teacher := contents.train_plan.data.labelled_by):
        said.append(f"Images were labelled by {teacher}.")
    if rival and rival.score:
        name = f"The model to beat, {rival.name},"
        said.append(reached(name, rival.score.percent, rival.input_size, rival.measured_ms))
    elif rival and rival.measured_ms and (ours := contents.measurement) and ours.measured_ms:
        said.append(
            f"{rival.name} takes {ms_text(rival.measured_ms)}, which is "
            f"{rival.measured_ms / ours.measured_ms:.1f} times this network's "
            f"{ms_text(ours.measured_ms)}."
        )
    return " ".join(said)


def confidence(train: TrainResult) -> str:
    """How far the model's confidence can be taken for a probability."""
    if not train.temperature:
        kept = "too few" if train.validation_images else "no"
        return (
            f"Confidence is not calibrated, as {kept} images were kept out of training for that. "
            "Do not take it for a probability."
        )
    fitted = f"logits are divided by {train.temperature}, which was fitted on "
    fitted += f"{train.validation_images:,} images"
    if train.validation_groups is None:
        return f"The model's {fitted}. A teacher may have been trained on those."
    if train.validation_groups < TELLING_GROUPS:
        return (
            f"The model's {fitted} that were kept out of training. Those are too few to calibrate "
            "it, so do not take its confidence for a probability."
        )
    return f"Confidence is calibrated: {fitted} that were kept out of training."


def trial(contents: RunContents) -> str | None:
    """What the trial of crops and mirroring found, if the training went by that."""
    searched, trained = contents.search_plan, contents.train_plan
    if searched and trained and searched.settings.augmentation == trained.settings.augmentation:
        return trained.trial or searched.trial
    return trained.trial if trained else None


def leakage(train: Trained, plan: TrainPlan) -> str | None:
    """Why the accuracy may not hold on new parts."""
    if train.leaked_images:  # An earlier release split these images.
        return (
            f"{train.leaked_images:,} of the {train.images:,} test images have a copy or a near "
            "duplicate among the training images, so the accuracy may be too high. "
            "`search eval` leaves them out."
        )
    if plan.data.named_groups or train.groups is None:
        return None
    ours = plan.data.test_held_out and plan.data.by_groups
    return near_duplicates_warning(train.images, train.groups) if ours else None


def may_be_far_lower(contents: RunContents) -> bool:
    """Whether so many test images have near duplicates that the headline must say so."""
    train, plan = contents.train, contents.train_plan
    if not (train and plan and leakage(train, plan)):
        return False
    apart = (train.groups or train.images) - train.leaked_images
    return apart < (1 - _MUCH_LEAKAGE_SHARE) * train.images


def _of_screening(train: Trained, plan: TrainPlan) -> Iterator[str]:
    yield from filter(None, [train.drift_notice])
    if train.knows_blank_frames:
        yield (
            "The output `novelty` lets some flat or noisy frames through. densenas and its "
            "examples also check for flat frames, and so must your own program. Remove any such "
            "frames from the training images."
        )
    point = train.inspection and train.inspection.operating_point
    if not (point and (wanted := point.max_missed_percent)):
        return
    if task_of(plan.architecture).COUNTS_BOXES and not point.counts_boxes:
        yield (
            "This threshold was chosen by images, and so may miss far more of the single defects. "
            "Repeat the command that trained the model, to choose it by boxes."
        )
    elif point.out_of_reach:
        yield (
            f"No threshold can promise that at most {wanted:g}% are missed, since too many defects "
            "in the validation images are not found at all. This one rejects every defective part "
            "among those images. Add images, or allow a larger budget."
        )
    elif not point.is_promised:
        share = max(train.validation_images / plan.data.train_images, _HELD_FOR_A_PROMISE)
        yield (
            f"There are too few defects to promise that at most {wanted:g}% are missed. The "
            f"validation images are worth {point.defects} independent ones, and it takes "
            f"{point.needed_defects}. That needs about {point.needed_defects / share:,.0f} "
            "defective parts among the training images, and --max-missed given from the start."
        )
    elif (train.missed_percent or 0) > wanted:
        yield (
            f"{train.missed_percent:.1f}% of the defects in the test images are missed, where "
            f"{wanted:g}% were allowed. They may differ from those in the training images."
        )


def _of_training(train: Trained, plan: TrainPlan) -> Iterator[str]:
    yield from filter(None, [train.agreement_notice, leakage(train, plan)])
    if left_out := train.left_out_images:
        yield left_out_notice(left_out, left_out + train.images + train.unreadable_images)
    if few := [name for name, (count, _) in (train.counts or {}).items() if count < _HANDFUL]:
        yield f"These classes have fewer than {_HANDFUL} training examples: {some(few)}. Add more."
    if untested := [name for name, recall in train.recall.items() if recall is None]:
        yield f"These classes have no test images, so nothing is known of them: {some(untested)}."
    low, high = train.interval
    if high - low > _WIDE_INTERVAL:
        parts = (
            f" in {train.groups:,} groups" if train.groups and train.groups < train.images else ""
        )
        yield (
            f"{train.images:,} test images{parts} are too few to tell the accuracy closely. "
            "Add more."
        )
    for one in train.by_set:
        if one.name == "earlier" and (one.before_percent or 0) > one.percent + _FORGOTTEN_POINTS:
            yield (
                f"On the earlier images, the model fell from {one.before_percent:.1f}% to "
                f"{one.percent:.1f}%. Check that both sets are labelled alike."
            )
    yield from train.doubts()
    yield from _of_screening(train, plan)
    if train.unreadable_images:
        yield f"{train.unreadable_images:,} test images could not be read, and are not counted."
    settings = plan.settings
    per_epoch = max(1, (plan.data.train_images - train.validation_images) // settings.batch_size)
    usual = settings.replace(epochs=None, steps=None).total_steps(per_epoch)
    if plan.total_steps < _SHORT_SHARE * usual:
        cause = "its time limit" if plan.cut_short and plan.wanted_steps else "its settings"
        yield (
            f"Training was cut short by {cause}: it took {plan.total_steps:,} steps, where the "
            f"default is {usual:,}. A longer one may be more accurate."
        )
    yield from train.data_warnings


def _of_export(contents: RunContents, export: Export) -> Iterator[str]:
    train, point = contents.train, export.operating_point
    if not (train and contents.model):
        return
    trained = contents.model.operating_point
    if point and trained and trained.is_promised and not point.is_promised:
        yield f"{export.path} has a threshold of its own, which cannot promise its misses."
    own = train.missed_percent or 0
    if (missed := export.exported_missed_percent or 0) > own + 1:
        yield f"{export.path} misses {missed:.1f}% of the defects, and the model {own:.1f}%."
    if (lost := train.percent - export.score.percent) <= 1:
        return
    if (train.groups or train.images) < TELLING_GROUPS:
        yield (
            f"{export.path} gets {lost:.1f} points less than the model in FP32, but "
            f"{train.images:,} such test images are too few to tell what it loses."
        )
    else:
        yield f"{export.path} is {lost:.1f} points less accurate than the model in FP32."


def doubts(contents: RunContents) -> Iterator[str]:
    """Whatever undermines the figures."""
    if contents.train and contents.train_plan:
        yield from _of_training(contents.train, contents.train_plan)
    sources = [n for m in (contents.model, contents.rival) if m for n in m.foreign_sources]
    yield from filter(None, [foreign_warning([*dict.fromkeys(sources)])])
    for export in contents.exports:
        yield from _of_export(contents, export)
    yield from filter(None, starmap(overflow_notice, contents.int8_forms.items()))
    if contents.framed and contents.framed.frame_notice:
        yield contents.framed.frame_notice
    if contents.notice:
        yield contents.notice
    for plan in filter(None, (contents.teacher_plan, contents.search_plan)):
        if 0 < plan.total_steps < _SHORT_SHARE * (plan.wanted_steps or 0):
            yield (
                f"The search was cut short by its time limit: it took {plan.total_steps:,} of its "
                f"{plan.wanted_steps:,} steps. Repeat the command with more --max-minutes for a "
                "longer one."
            )
            break
    yield from contents.search.warnings if contents.search else ()
    if table := contents.table:
        yield from filter(None, (table.fallback_notice, table.launch_notice, table.int8_notice))
        yield from (f"The table is unreliable: {doubt}." for doubt in table.doubts)


def warn_of_doubts(run: StrPath) -> tuple[str, ...]:
    """Logs the report's warnings, and gives them. Under torchrun, only one rank has the files."""
    found = () if int(os.environ.get("RANK", 0)) else tuple(doubts(RunContents(run)))
    for doubt in found:
        log.warning("%s", doubt)
    return found
