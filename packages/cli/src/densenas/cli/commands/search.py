"""The `search` command."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import click

from densenas.cli import next_steps, options, scores_text, text
from densenas.cli.command import Group, Output
from densenas.core.progress import ms_text


@click.group(cls=Group)
def search() -> None:
    """Search for an architecture, train it, and use it."""


def _named(run: object) -> list[object]:
    return [] if Path(str(run)) == Path("run") else [run]


@search.command()
@options.data
@options.lut
@options.target
@options.margin
@options.no_measure
@options.recipe
@options.time_limit
@options.max_classes
@click.option("--lambda", "cost_weight", type=float, help="A fixed cost weight, for no target.")
@click.option("--cost-base", type=float, help="τ, in the loss λ·ln(cost)/ln τ. [default: 15]")
@click.option("--cost-model", type=click.Choice(["chained", "local"]), help="With --lambda.")
@click.option("--arch-lr", type=float, help="For α and β. [default: by the number of steps]")
@click.option("--macs", is_flag=True, help="Search --space on MACs, with no table.")
@options.space
@options.model_files("space", kinds=("checkpoint",))
@options.shape
@options.tensorboard
@click.option("--out", default="run", show_default=True, help="The run's folder.")
@options.force
@options.host
def run(
    data: str | None, lut: str | None, macs: bool, space: str | None, out: str, **flags: Any
) -> Output:
    """Search the table's space. Run again, it continues where it stopped."""
    from densenas.cli import resolving
    from densenas.core import DensenasError, load_space
    from densenas.core.spaces.kinds import AnySpace
    from densenas.latency import Table
    from densenas.search import SearchSettings, load_data, search

    costs: Table | AnySpace
    images = None if data is None else load_data(data)
    if macs := macs or bool(flags["target_mmacs"] and not lut):
        costs = resolving.space(space, images, flags)
    else:
        shape = resolving.taken(flags, "input_size", "channels", "classes")
        if (space and not load_space(space).parent_name) or any(shape.values()):
            raise DensenasError(
                "A table fixes the space and its input. Give these flags to `latency build-lut`, "
                "or add --macs to search without a table."
            )
        costs = resolving.table(lut)
    how = resolving.taken(flags, "device", "workers", "force", "tensorboard")
    how |= {"measure": not flags.pop("no_measure"), "margin_percent": flags.pop("margin")}
    flags["target"] = resolving.target(flags, not macs)
    settings = resolving.recipe(SearchSettings, flags)
    result = search(costs, images, settings, out, parent=None if macs else space, **how)
    lines = [*text.derived(result), text.field("Written", Path(out) / "arch.json")]
    following = ["search", "train", *_named(out), *next_steps.train_flags(out)]
    return Output(result.to_dict(), lines, following)


@search.command()
@click.argument("run", default="run")
@click.option("--lut", metavar="FILE", help="Another table of the space. [default: the run's own]")
@options.target
@options.margin
@options.no_measure
@click.option("--max-macs", type=options.POSITIVE, help="A limit on MACs, such as 300e6.")
@click.option("--max-params", type=options.POSITIVE, help="A limit on parameters.")
@click.option("--points", type=int, help="Derive a front of so many. [default: 6 for a range]")
@options.data
@options.device
@click.option("--out", metavar="FILE", help="The architecture. [default: in RUN/derived]")
@options.force
@options.host
def derive(run: str, lut: str | None, points: int | None, out: str | None, **flags: Any) -> Output:
    """Another network from a finished search, or the trade-off between accuracy and latency."""
    from densenas.cli import resolving
    from densenas.core import DensenasError
    from densenas.core.storage.run_folder import RunFolder
    from densenas.latency import Table
    from densenas.search import derive, derive_front
    from densenas.search.derivation import searched_target

    table, searched = Table.load(lut) if lut else None, searched_target(run)
    target = resolving.target(flags, bool(table) or RunFolder(run).table.exists())
    flags |= {"measure": not flags.pop("no_measure"), "margin_percent": flags.pop("margin")}
    low, high = target or (searched if searched and not out else (0, 0))
    if low == high and points is None:
        result = derive(run, target and target[0], table, out, **flags)
        lines = [*text.derived(result), text.field("Written", result.path)]
        trained = next_steps.unused(Path(result.path).with_suffix(""), result.architecture)
        data = text.named_data(flags["data"])
        following = ["search", "train", result.path, *data, "--out", trained]
        return Output(result.to_dict(), lines, following)
    if out:
        raise DensenasError("A front is several files, in RUN/derived. Leave out --out.")
    front = derive_front(run, target, 6 if points is None else points, table, **flags)
    rows = []
    for point in front.points:
        times = map(ms_text, (point.predicted_ms, point.measured_ms))
        rows.append(
            [f"{point.target:g}", *times, f"{point.inherited_score.percent:.1f}%", point.path]
        )
    head = [
        "Target",
        "Predicted",
        "Measured",
        f"Inherited {front.points[0].inherited_score.metric}",
        "Architecture",
    ]
    batch_size = front.points[0].batch_size
    lines = [*text.columns([head, *rows]), *([f"At batch {batch_size}."] if batch_size else [])]
    return Output(front.to_dict(), lines, ["densenas", "report", *_named(run)])


@search.command()
@click.argument("source", metavar="[RUN|ARCH]", required=False)
@options.data
@options.recipe
@options.time_limit
@options.input_size
@options.goal
@options.teacher
@options.unlabelled
@options.model_files("teacher", "init", "source")
@click.option("--init", metavar="MODEL", help="Fine-tune this model, on any classes.")
@click.option("--forget", is_flag=True, help="With --init, leave out its run's images.")
@options.tensorboard
@click.option("--out", metavar="DIR", help="[default: the run itself, or run]")
@options.force
def train(source: str | None, data: Any, out: str | None, **flags: Any) -> Output:
    """Train a network, or fine-tune a pretrained one. Run again, it continues where it stopped."""
    from densenas.cli import resolving
    from densenas.pipeline.report.summary import warn_of_doubts
    from densenas.search import TrainSettings, train

    how = resolving.taken(
        flags, "init", "teacher", "input_size", "device", "workers", "force", "tensorboard"
    )
    how |= resolving.taken(flags, "good", "max_missed_percent", "forget")
    unlabelled, settings = flags.pop("unlabelled"), resolving.recipe(TrainSettings, flags)
    if unlabelled:
        data = resolving.with_unlabelled(source, data, unlabelled, out, how)
    result = train(source, data, settings, out, **how)
    lines = [*text.parent(result.parent), *scores_text.evaluation(result)]
    lines.append(text.field("Written", result.model))
    folder = Path(result.model).parent
    warn_of_doubts(folder)
    following = ["densenas", "export", next_steps.export_command(folder), *_named(folder)]
    return Output(result.to_dict(), lines, following)


@search.command("eval")
@click.argument("model", default="run")
@options.data
@options.device
@options.good
@click.option("--csv", metavar="FILE", help="Also write each image's prediction to this file.")
@options.force
@options.model_files("model")
def eval_(model: str, data: str | None, **flags: Any) -> Output:
    """Score a model on its test images, or on other images that it was not trained on."""
    from densenas.search import evaluate

    result = evaluate(model, data, **flags)
    return Output(result.model_dump(mode="json"), scores_text.evaluation(result))


@search.command()
@click.argument("model")
@click.argument("images", metavar="IMAGE|VIDEO|FOLDER...", nargs=-1, required=True)
@click.option(
    "--top", default=3, show_default=True, type=click.IntRange(1), help="Classes to list."
)
@click.option("--draw", metavar="DIR", help="Also write each image with its boxes to this folder.")
@options.force
@options.model_files("model")
def predict(model: str, images: tuple[str, ...], top: int, draw: str | None, force: bool) -> Output:
    """Classify images and videos, or find their boxes. A folder stands for all of its images."""
    from densenas.core import DensenasError
    from densenas.train.evaluation.predict import answers, save_drawings
    from densenas.train.teachers.predictor import load_predictor

    loaded = load_predictor(model)
    if draw and loaded.threshold is None:
        raise DensenasError(f"{model} is a classifier, and has no boxes to draw. Remove --draw.")
    results = [*answers(loaded, images, top)]
    lines = text.columns([result.image, result] for result in results)
    if draw:
        save_drawings(loaded, images, results, Path(draw), force)
        lines.append(text.field("Written", draw))
    failure = "\n".join(result.error for result in results if result.error)
    return Output({"predictions": [r.model_dump() for r in results]}, lines, failure=failure)


@search.command()
@click.argument("run", default="run")
@options.data
@click.option("--randoms", default=4, show_default=True, help="Random networks to train.")
@click.option("--seeds", default=1, show_default=True, help="Trainings of each network.")
@options.recipe
@options.no_measure
@options.force
@options.host
def compare(run: str, data: str | None, **flags: Any) -> Output:
    """Train the found network beside random ones, and its whole parent or MobileNetV2."""
    from densenas.cli import resolving
    from densenas.search import TrainSettings, compare
    from densenas.train.tasks import task_of

    how = resolving.taken(flags, "randoms", "seeds", "device", "workers", "force")
    how["measure"] = not flags.pop("no_measure")
    result = compare(run, data, resolving.recipe(TrainSettings, flags), **how)

    headings = task_of(result.contenders[0].architecture).RESULT.COMPARED

    def spread(values: Any) -> str:
        return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")

    rows = [
        [
            *(one.name, ms_text(one.predicted_ms), ms_text(one.measured_ms)),
            *(f"{one.macs / 1e6:.1f}", *(spread(getattr(one, key)) for key in headings)),
        ]
        for one in result.contenders
    ]
    head = ["Network", "Predicted", "Measured", "MMACs", *headings.values()]
    lines = text.columns([head, *rows])
    if randoms := [one.score.percent for one in result.contenders if one.kind == "random"]:
        lead = result.contenders[0].score.percent - fmean(randoms)
        lines.append(f"Random networks: {spread(randoms)}. Found, less their mean: {lead:+.2f}.")
    if result.batch_size:
        lines.append(f"At batch {result.batch_size}.")
        if result.contenders[0].measured_ms is None:
            rough = any(one.kind == "mobilenet-v2" for one in result.contenders)
            lines.append("Predicted only." + " MobileNetV2's latency is a rough estimate." * rough)
    return Output(result.to_dict(), lines, ["densenas", "report", *_named(run)])
