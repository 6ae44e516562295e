"""Commands for the whole pipeline and its report."""

from typing import Any

import click

from densenas.cli import next_steps, options, scores_text, text
from densenas.cli.command import Command, Output

_DEMO_SEARCH_EPOCHS, _DEMO_TRAIN_EPOCHS = 10, 12
_TIMES = "predicted_ms", "measured_ms", "median_ms", "p90_ms", "paced_ms"
_SCREENING = "scored_against", "unknown_percent", "missed_percent", "false_alarm_percent"


def _summary(result: Any) -> Output:
    found, exported, metric = result.search, result.export, result.train.METRIC
    values = {
        **exported.model_dump(
            include={*_TIMES, "batch_size", "budget", "budget_note", "exported_top1", "frame_ms"}
        ),
        f"exported_{metric}": getattr(exported.score, metric),
        f"supernet_{metric}": getattr(found.supernet_score, metric),
        **result.train.model_dump(include={*result.train.COMPARED, "top5", *_SCREENING}),
        "parent": found.parent,
        "input_size": found.architecture.input_size,
        **result.model_dump(mode="json"),
    }
    lines = [
        *text.parent(found.parent),
        *text.network(found.architecture),
        *text.searched(found),
        *scores_text.accuracy(result.train),
        *text.exported_accuracy(exported),
        *text.budget(found),
        *text.measurement(exported),
        *text.frames(exported),
        *(text.field("" if index else "Written", file) for index, file in enumerate(result.files)),
    ]
    return Output(values, lines)


@click.command(cls=Command)
@click.option("--out", default="demo", show_default=True, help="The run's folder.")
@options.force
@options.host
def demo(out: str, force: bool) -> Output:
    """The whole pipeline on the bundled Fashion-MNIST sample, in a few minutes."""
    from densenas import pipeline
    from densenas.search import SearchSettings, TrainSettings

    # These lengths are the demo's usual ones, so nothing counts as cut short.
    searching = SearchSettings(
        usual_length=(1, _DEMO_SEARCH_EPOCHS, _DEMO_SEARCH_EPOCHS), effort="normal"
    )
    training = TrainSettings(usual_length=(1, _DEMO_TRAIN_EPOCHS, _DEMO_TRAIN_EPOCHS))
    result = pipeline.run(
        "sample", None, out, search_settings=searching, train_settings=training, force=force
    )
    summary = _summary(result)
    own = "For your own images, give their folder to `densenas run --data`."
    return Output(summary.values, [*summary.lines, own], ["search", "eval", out])


@click.command(cls=Command, first=("data", "target_ms", "host", "gpu", "max_minutes", "out"))
@options.data
@click.option("--target-ms", type=options.RANGE, help="The latency budget for one batch.")
@options.check
@options.margin
@options.no_measure
@click.option("--lut", metavar="FILE", help="Use this table instead of measuring one.")
@options.space
@options.shape
@options.backend
@options.max_seconds
@options.learning
@click.option("--search-epochs", type=int, help="Of the supernet, or of the parent's fine-tuning.")
@click.option("--epochs", "--train-epochs", type=int, help="Of the winner's training.")
@click.option("--train-batch-size", type=int, help="Images in a training step, over all ranks.")
@options.time_limit
@options.goal
@options.teacher
@options.keep
@options.unlabelled
@options.rival
@options.model_files("teacher", "rival", "space")
@options.max_classes
@options.device
@click.option("--out", default="run", show_default=True, help="The run's folder.")
@options.force
@options.host
def run(data: str | None, lut: str | None, out: str, check: bool, **flags: Any) -> Output:
    """Table, search, train, export and report. Run again, it continues where it stopped."""
    from densenas import pipeline
    from densenas.cli import resolving
    from densenas.latency import Table
    from densenas.search import SearchSettings, TrainSettings

    if data is None:
        raise click.UsageError("Give --data: a path, or a name such as sample.")
    shared = ("effort", "augment", "mirror", "crop_fraction", "balance", "seed", "accumulate")
    preset, common = flags.pop("preset"), resolving.taken(flags, *shared)
    common["batch_size"] = flags.pop("train_batch_size")
    flags["search_settings"] = SearchSettings.preset(
        preset, epochs=flags.pop("search_epochs"), max_classes=flags.pop("max_classes"), **common
    )
    flags["train_settings"] = TrainSettings.preset(preset, epochs=flags.pop("epochs"), **common)
    table = Table.load(lut) if lut else None
    backend, flags["more_gpus"] = resolving.backend(flags, table, shared=True)
    flags |= {"measure": not flags.pop("no_measure"), "margin_percent": flags.pop("margin")}
    result = pipeline.run(data, out=out, table=table, backend=backend, **flags)
    summary = _summary(result)
    following = ["search", "compare" if result.search.supernet_score else "eval", out]
    failure = text.unless_met(result.export) if check else None
    return Output(summary.values, summary.lines, following, failure)


@click.command(cls=Command)
@click.argument("frames", metavar="IMAGE|VIDEO|FOLDER")
@options.teacher
@options.keep
@options.model_files("teacher")
@click.option("--pick", type=int, metavar="N", help="Copy the N images most worth labelling.")
@options.data
@options.device_alone
@click.option("--out", default="labels", show_default=True, help="The folder to write.")
@options.force
def label(frames: str, teacher: str | None, out: str, **flags: Any) -> Output:
    """Label images and videos, or pick some to label. Run again, it continues where it stopped."""
    from densenas.label import label
    from densenas.label.teaching import renames

    result = label(frames, teacher, out, **flags)
    own = text.named_data(flags["data"]) or ["--data", out]
    if flags["pick"] or flags["data"]:
        further = ["--unlabelled", frames, *["--teacher", teacher] * bool(teacher)]
    else:
        further = ["--rival", teacher] * (not renames(flags["keep"]))
    following = ["densenas", "run", *own, *further, *next_steps.new_run_flags()]
    return Output(result.to_dict(), text.labels(result), following)


@click.command(cls=Command)
@click.argument("run", default="run")
@options.rival
@options.model_files("rival")
@options.host
def report(run: str, rival: Any) -> Output:
    """Write RUN/report.html: one file that can be handed on."""
    from densenas.pipeline.report.page import write_report
    from densenas.pipeline.rivals import add_rival_later

    if rival:
        add_rival_later(run, rival)
    path = str(write_report(run))
    return Output({"path": path}, [text.field("Written", path)])
