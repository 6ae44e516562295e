"""Flags that several commands share."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click
from click import option

F = TypeVar("F", bound=Callable[..., Any])
# Each group's title, and the pattern of its flags' names. A flag goes into the first that fits.
HELP_GROUPS = {
    "Reading the images": "class_depth|no_splits|.*_column|group_.*|(exact_)?labels|pixel_range",
    "What is timed": "python|backend|precision|int8_form|batch_size|threads|frame_size|fps|"
    "cuda_graphs|workspace_mb|optimization_level|layout|max_seconds|lut|no_measure",
    "The search": "space|input_size|channels|classes|margin|search_epochs|max_classes",
    "Training": "effort|epochs|preset|augment|mirror|crop_fraction|balance|seed|accumulate|"
    "train_batch_size|device|workers",
    "Inspection": "good|max_missed_percent",
    "Your own models": r"teacher|keep|unlabelled|rival|onnx_\w+|checkpoint_\w+",
    "Other options": ".*",
}


class _Positive(click.ParamType[float]):
    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if not 0 < (number := click.FLOAT.convert(value, param, ctx)) < math.inf:
            self.fail(f"'{value}' is not a positive, finite number.", param, ctx)
        return number


POSITIVE = _Positive()


class Numbers(click.ParamType[tuple[Any, ...]]):
    """Numbers with a separator between them. With `pair`, one number stands for both."""

    def __init__(
        self, name: str, separator: str, kind: type, pair: bool = True, least: float = 0
    ) -> None:
        self.name, self.separator, self.kind, self.pair = name, separator, kind, pair
        self.least = least

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def text(self, numbers: tuple[Any, ...]) -> str:
        """As a user would type them."""
        shown = dict.fromkeys(numbers) if self.pair else numbers
        return self.separator.lstrip("[")[0].join(map(str, shown))

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        try:
            numbers = tuple(map(self.kind, re.split(self.separator, str(value))))
        except ValueError:
            numbers = ()
        in_range = all(self.least <= n and math.isfinite(n) for n in numbers)
        if not numbers or not in_range or (self.pair and numbers[2:]):
            self.fail(f"'{value}' is not of the form {self.name}.", param, ctx)
        return (numbers[0], numbers[-1]) if self.pair else numbers


class _JsonObject(click.ParamType[dict[str, Any]]):
    name = "json"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> dict[str, Any]:
        found = None
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
        if not isinstance(found, dict):
            self.fail("""Give a JSON object, such as '{"momentum": 0.8}'.""", param, ctx)
        return found


def bundle(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorate in reversed(options):
            function = decorate(function)
        return function

    return apply


def flag(name: str, text: str) -> Callable[[F], F]:
    """None when it is not given, so that it overrides nothing."""
    return option(name, is_flag=True, default=None, help=text)


RANGE = Numbers("X|LO:HI", ":", float)
_SIZE = Numbers("N|HxW", "[xX×]", int)
_CHANNELS = Numbers("R,G,B", ",", float, pair=False)

force = option("--force", is_flag=True, help="Replace an earlier result.")
lut = option("--lut", metavar="FILE", help="The table. [default: a run's own, or lut.json]")
device_alone = option("--device", help="cpu, cuda or cuda:N. [default: a GPU if there is one]")
device = bundle(
    device_alone,
    option(
        "--workers", type=click.IntRange(0, 256), help="Processes that decode images; 0 for none."
    ),
)
no_measure = option("--no-measure", is_flag=True, help="Rely on predicted latency.")
tensorboard = option("--tensorboard", is_flag=True, help="Also write TensorBoard logs.")
max_seconds = option("--max-seconds", type=POSITIVE, help="Time to spend on sampling.")
margin = option("--margin", type=float, metavar="PERCENT", help="Stay this far under target.")
space = option(
    "--space",
    metavar="NAME|FILE",
    help="A preset, a TOML file, a pretrained network, a checkpoint, a run, or pretrained.",
)
input_size = option("--input-size", type=_SIZE, help="Input size in pixels.")
shape = bundle(
    input_size,
    option("--channels", type=int, help="1 for grey, 3 for colour."),
    option("--classes", type=int, help="Classes of the deployed network."),
)
target = bundle(
    option("--target-ms", type=RANGE, help="The latency budget for one batch, or a range."),
    option("--target-mmacs", type=RANGE, help="The budget in million MACs, with no table."),
)
engine = bundle(
    option("--gpu", type=Numbers("N[,N...]", ",", int, pair=False), help="Measure on this card."),
    option("--batch-size", type=int, help="Images in one timed call, as you deploy. [default: 1]"),
    option(
        "--precision", type=click.Choice(["fp32", "tf32", "fp16", "int8"]), help="[default: fp32]"
    ),
    option("--int8-form", metavar="NAME", help="[default: one that is right on any CPU]"),
    option(
        "--frame-size",
        type=Numbers("HxW", "[xX×]", int),
        help="The camera's frames. The budget then covers resizing one too.",
    ),
    option("--fps", type=POSITIVE, help="The camera's pace. The budget then holds at it."),
    flag("--cuda-graphs", "Replay as CUDA graphs."),
    option("--workspace-mb", type=int, help="TensorRT's scratch memory. [default: 2048]"),
    option("--optimization-level", type=int, help="TensorRT's effort, 0 to 5. [default: 3]"),
)
backend = bundle(
    option("--backend", metavar="NAME", help="onnxruntime, openvino, litert, tensorrt or torch."),
    engine,
    option("--threads", type=int, help="CPU threads. [default: 1]"),
    option(
        "--layout",
        type=click.Choice(["channels_last", "channels_first"]),
        help="For torch. [default: the quicker]",
    ),
)
learning = bundle(
    option("--preset", default="default", help="default, or paper for the published recipe."),
    option(
        "--effort",
        type=click.Choice(["quick", "normal", "thorough"]),
        help="How long every stage is. [default: normal; thorough for a whole run on a GPU]",
    ),
    option(
        "--augment",
        type=click.Choice(["auto", "none", "light", "photo", "paper"]),
        help="light shifts the whole frame, and photo crops it. [default: a short trial decides]",
    ),
    option(
        "--mirror",
        type=click.Choice(["none", "left-right", "up-down", "both"]),
        help="[default: the trial decides; left-right with --augment]",
    ),
    option(
        "--crop",
        "crop_fraction",
        type=click.FloatRange(0, 1),
        metavar="FRACTION",
        help="The network sees only this share of the centre. [default: 0, the whole frame]",
    ),
    flag("--balance", "Draw every class equally often."),
    option("--seed", type=int, help="[default: 0]"),
    option("--accumulate", type=int, help="Split each batch into this many parts."),
)
recipe = bundle(
    learning,
    option("--epochs", type=int, help="[default: by the size of the data]"),
    option("--steps", type=int, help="The schedule in steps, instead of epochs."),
    option(
        "--batch-size",
        type=int,
        help="The total over all ranks. [default: 64, or 32 if pretrained]",
    ),
    option("--lr", type=float, help="The peak learning rate."),
    option("--settings", type=_JsonObject(), help="Settings that have no flag, by name."),
    device,
)
teacher = option(
    "--teacher", metavar="MODEL", help="Learn from this model, checkpoint or ONNX file."
)
keep = option(
    "--keep",
    metavar="A,B,...",
    callback=lambda context, option, names: tuple(filter(None, (names or "").split(","))),
    help="The classes that the teacher labels. NAME=A+B merges two. [default: all]",
)
unlabelled = option(
    "--unlabelled",
    metavar="PATH",
    help="Also train on these images or videos, labelled by a model.",
)
good = option("--good", metavar="CLASS", help="The class that passes an inspection.")
goal = bundle(
    good,
    option(
        "--max-missed",
        "max_missed_percent",
        type=click.FloatRange(0, 100, min_open=True, max_open=True),
        metavar="PERCENT",
        help="Set the threshold so that at most this share of the defects passes.",
    ),
)
rival = option("--rival", metavar="MODEL", help="Show this model as the one to beat.")
time_limit = option("--max-minutes", type=POSITIVE, help="Fit all of it into about this time.")
max_classes = option("--max-classes", type=int, help="Search on the first N classes only.")
check = option("--check", is_flag=True, help="Fail unless the budget is met, for your CI.")
budget = option("--target-ms", type=POSITIVE, help="A budget to judge. [default: the run's own]")


_READING: dict[str, dict[str, Any]] = {
    "class_depth": {
        "type": click.IntRange(1, 32),
        "help": "Levels of folders that make a class. [default: 1]",
    },
    "no_splits": {"is_flag": True, "help": "Take no folder or column for a split."},
    "label_column": {"metavar": "NAME", "help": "A sheet's column of labels."},
    "split_column": {"metavar": "NAME", "help": "A sheet's column of splits."},
    "group_column": {"metavar": "NAME", "help": "A sheet's column that says which part is shown."},
    "group_pattern": {"metavar": "REGEX", "help": "The part that is shown, found in the path."},
    "labels": {"type": click.Choice(["classes", "boxes"]), "help": "Where images have both."},
    "exact_labels": {"is_flag": True, "help": "Take every label as it is written."},
    "pixel_range": {
        "type": Numbers("LO:HI", ":", float, least=-math.inf),
        "help": "Black and white, in images of over 8 bits.",
    },
}


def data(command: Callable[..., Any]) -> Callable[..., Any]:
    """--data. With a flag that says how to read it, the command is given the images themselves."""

    @functools.wraps(command)
    def with_data(**flags: Any) -> Any:
        if given := {key: value for key in _READING if (value := flags.pop(key))}:
            from densenas.search import ReadingSettings, load_data

            if flags["data"] is None:
                raise click.UsageError(f"--{next(iter(given)).replace('_', '-')} goes with --data.")
            flags["data"] = load_data(flags["data"], ReadingSettings.parse(given, "Settings"))
        return command(**flags)

    named = "Images: a path, sample, fashion-mnist, cifar10 or cifar100."
    reading = (option(f"--{key.replace('_', '-')}", **how) for key, how in _READING.items())
    return bundle(option("--data", metavar="PATH|NAME", help=named), *reading)(with_data)


# The commands that time something, by their first words.
_TIMING = ("densenas run", "densenas export", "latency measure", "search run", "search compare")


def host(command: Callable[..., Any]) -> Callable[..., Any]:
    """--host and --python. The command that is suggested next gets them too."""

    @functools.wraps(command)
    def on_host(host: str | None, python: str | None, **flags: Any) -> Any:
        from densenas.latency.hosts import measuring_on

        with measuring_on(host, python):
            output = command(**flags)
        if " ".join(map(str, output.next_command[:2])) not in _TIMING:
            return output
        named = ["--host", host] * bool(host) + ["--python", python] * bool(python)
        return dataclasses.replace(output, next_command=[*output.next_command, *named])

    return bundle(
        option("--host", metavar="[USER@]NAME", help="Measure on this device, over ssh."),
        option("--python", metavar="PATH", help="The interpreter there, or another one here."),
    )(on_host)


_DESCRIPTION: dict[str, tuple[str, dict[str, Any]]] = {
    "mean": ("mean", {"type": _CHANNELS, "help": "For values from 0 to 1."}),
    "std": ("std", {"type": _CHANNELS, "help": "Likewise."}),
    "size": ("input_size", {"type": _SIZE, "help": "If it takes any size."}),
    "crop": ("crop_fraction", {"type": float, "help": "The share of the centre that it sees."}),
    "classes": (
        "classes",
        {"metavar": "A,B,...|FILE", "help": "[default: its own, or the data's]"},
    ),
    "bgr": ("bgr", {"is_flag": True, "default": None, "help": "It takes BGR."}),
}


def model_files(
    *names: str, kinds: tuple[str, ...] = ("onnx", "checkpoint")
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The flags that describe someone else's file of those kinds, in any of these arguments."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def described(**flags: Any) -> Any:
            from densenas.cli.resolving import described_files
            from densenas.core.sources.pretrained.description import describing

            given = {
                kind: {key: flags.pop(f"{kind}_{flag}") for flag, (key, _) in _DESCRIPTION.items()}
                for kind in kinds
            }
            with describing(*described_files([flags[n] for n in names if flags[n]], given)):
                return command(**flags)

        each = (
            option(f"--{kind}-{flag}", **how)
            for kind in kinds
            for flag, (_, how) in _DESCRIPTION.items()
        )
        return bundle(*each)(described)

    return decorate
