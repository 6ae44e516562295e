"""The top of the report: what the result is worth, in plain words."""

from collections.abc import Iterator
from statistics import fmean

from densenas.cli import text
from densenas.cli.report.contents import RunContents
from densenas.latency.measurement import predicted_only
from densenas.latency.verdict import target_of
from densenas.search import TrainResult
from densenas.search.data.readers.listing import some
from densenas.search.engine.scoring import interval_percent
from densenas.search.training.records import TrainPlan

_HANDFUL = 10
_WIDE_INTERVAL = 10.0
_SHORT_SHARE = 0.7
_BASELINES = {
    "parent": "Fine-tuning the whole pretrained network at {size} pixels",
    "distilled-parent": "The same with distillation",
    "mobilenet-v2": "The best MobileNetV2 of about this latency",
}


def interval(train: TrainResult) -> tuple[float, float]:
    return interval_percent(round(train.top1 * train.images / 100), train.images)


def verdict(contents: RunContents) -> tuple[str, str, str]:
    """A headline, whether it is good news, bad news or neither, and what to do next."""
    if contents.architecture is None:
        return "The search is unfinished.", "open", "Run the same command again to continue it."
    if contents.search is None or contents.search.target is None:
        return "No budget was set.", "open", ""
    if contents.table is None:
        if contents.architecture.macs > 1e6 * contents.search.target:
            return "The budget in MACs is not met.", "bad", "Search with the data's own --classes."
        return "The budget in MACs is met.", "good", ""
    measurement = contents.measurement or predicted_only(contents.table, None)
    result = measurement.judged(target_of(contents.run.path, None), contents.table)
    kind = {"met": "good", "not met": "bad"}.get(result.budget or "", "open")
    return f"The budget is {result.budget}.", kind, result.budget_note or ""


def baseline(contents: RunContents) -> str:
    if contents.comparison is None:
        return "No baseline has been trained. `search compare` trains one." * bool(contents.search)
    found, *others = contents.comparison.contenders
    said = []
    for kind, name in _BASELINES.items():
        if rivals := [one for one in others if one.kind == kind]:
            best = max(rivals, key=lambda one: fmean(one.top1))
            size = "{}×{}".format(*best.architecture.input_size)
            speed = f" in {text.ms(best.measured_ms)}" if best.measured_ms else ""
            said.append(f"{name.format(size=size)} reached {fmean(best.top1):.1f}%{speed}.")
    return " ".join([*said, f"In that comparison, this network reached {fmean(found.top1):.1f}%."])


def _of_training(train: TrainResult, plan: TrainPlan) -> Iterator[str]:
    if copied := max(train.seen_images or 0, train.copied_images or 0):
        yield (
            f"{copied:,} of the test images are copies of training images, so the accuracy is too "
            "high. `densenas data check` names them."
        )
    if few := [name for name, (count, _) in (train.counts or {}).items() if count < _HANDFUL]:
        yield f"These classes have fewer than {_HANDFUL} training images: {some(few)}. Add more."
    if untested := [name for name, recall in train.recall.items() if recall is None]:
        yield f"These classes have no test images, so nothing is known of them: {some(untested)}."
    low, high = interval(train)
    if high - low > _WIDE_INTERVAL:
        yield f"{train.images:,} test images are too few to tell the accuracy closely. Add more."
    if low <= train.largest_class_percent:
        yield (
            f"Always naming the largest class would score {train.largest_class_percent:.1f}%, "
            "which is no worse."
        )
    if train.unreadable_images:
        yield f"{train.unreadable_images:,} test images could not be read, and are not counted."
    settings = plan.settings
    per_epoch = max(1, (plan.data.train_images - train.validation_images) // settings.batch_size)
    usual = settings.replace(epochs=None, steps=None).total_steps(per_epoch)
    if plan.total_steps < _SHORT_SHARE * usual:
        cause = "--max-minutes" if settings.max_minutes else "its settings"
        yield (
            f"Training was cut short by {cause}: it took {plan.total_steps:,} steps, where the "
            f"default is {usual:,}. A longer one may be more accurate."
        )
    yield from train.data_warnings


def doubts(contents: RunContents) -> Iterator[str]:
    """Whatever undermines the figures."""
    if contents.train and contents.train_plan:
        yield from _of_training(contents.train, contents.train_plan)
    for export in contents.exports:
        if contents.train and (lost := contents.train.top1 - (export.exported_top1 or 0)) > 1:
            yield f"{export.path} is {lost:.1f} points less accurate than the model in FP32."
    if contents.notice:
        yield contents.notice
    yield from contents.search.warnings if contents.search else ()
    if table := contents.table:
        yield from filter(None, (table.launch_notice, table.int8_notice))
        yield from (f"The table is unreliable: {doubt}." for doubt in table.doubts)
