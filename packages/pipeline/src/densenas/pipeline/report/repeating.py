"""The commands that repeat a run."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.latency.backends import BACKENDS
from densenas.pipeline.report.contents import RunContents
from densenas.search.engine.recipe import Recipe
from densenas.search.engine.stages import Plan
from densenas.search.methods import method_for

# Settings that have a flag of their own name. The rest go into --settings.
_FLAGGED = (
    *("epochs", "steps", "batch_size", "accumulate", "lr", "augment", "mirror", "crop_fraction"),
    *("effort", "balance", "seed", "max_classes", "cost_base", "cost_model", "arch_lr"),
)
_RENAMED = {"cost_weight": "--lambda", "crop_fraction": "--crop"}


def _flags(
    plan: Plan, settings: Recipe, implied: str = "default", balanced: bool = False
) -> Iterator[object]:
    """Those that the settings need beyond the nearest preset. `implied` needs no --preset.

    A training is `balanced` without a flag if its search was.
    """
    wanted = settings.model_dump(mode="json", exclude={"target"})
    # A time limit would give another schedule on another machine. A length that it did not change
    # stays unsaid, since a search's --steps would also be its teacher's.
    wanted["max_minutes"] = None
    if settings.max_minutes and plan.total_steps != plan.wanted_steps:
        wanted["steps"] = plan.total_steps

    def changes(preset: str) -> dict[str, object]:
        base = settings.preset(preset, target=getattr(settings, "target", None))
        usual = base.model_dump(mode="json") | {"crop_fraction": base.completed().crop_fraction}
        usual |= {"balance": balanced}
        return {key: value for key, value in wanted.items() if value != usual.get(key)}

    presets = [name for name in settings.PRESETS if name != "default" or name == implied]
    preset = min(presets, key=lambda name: len(changes(name)))
    yield from ("--data", plan.data.source or "DATA", *plan.data.reading.flags)
    if preset != implied:
        yield from ("--preset", preset)
    rest = {}
    for key, value in changes(preset).items():
        flag = _RENAMED.get(key, f"--{key.replace('_', '-')}")
        if key not in (*_FLAGGED, "cost_weight") or value is None or value is False:
            rest[key] = value
        else:
            yield from (flag,) if value is True else (flag, value)
    if rest:
        yield from ("--settings", json.dumps(rest))


def _space_flags(space: AnySpace, run: RunFolder) -> list[object]:
    only = ["--input-size", "x".join(map(str, space.input_size))] * (len(space.sizes) == 1)
    shape = "--channels", space.channels, "--classes", space.classes
    return ["--macs", "--space", method_for(space).space_source(run), *only, *shape]


def commands(contents: RunContents) -> list[str]:
    run, lines = contents.run, []
    # A search that had no time leaves only its network to train again.
    if plan := contents.search_plan if contents.distribution else None:
        words = ["search", "run", *_flags(plan, plan.settings, method_for(plan.space).PRESET)]
        words += ["--lut", run.table] if plan.table_hash else _space_flags(plan.space, run)
        if target := plan.settings.target:
            budget = ":".join(map(str, dict.fromkeys(target)))
            words += ["--target-ms" if plan.table_hash else "--target-mmacs", budget]
        if contents.search and contents.search.target:
            words += ["--margin", contents.search.margin_percent, "--no-measure"]
        lines.append([*words, "--out", "again"])
    if training := contents.train_plan:
        source = Path("again") if plan else run.architecture
        tuned = bool(training.init_sha256) and not training.parent
        implied = "pretrained" if training.parent else "fine-tune" if tuned else "default"
        own_teacher = training.parent and RunFolder(run.teacher).model.exists()
        implied = (
            "distil" if training.parent and (own_teacher or training.teacher_identity) else implied
        )
        flags = [
            *_flags(training, training.settings, implied, bool(plan and plan.settings.balance))
        ]
        source = run.path if training.parent and not plan else source
        flags += ["--init", "MODEL"] if tuned else []
        if training.teacher_identity and not (
            own_teacher
            and training.teacher_identity == stored_identity(RunFolder(run.teacher).model)
        ):
            flags += ["--teacher", "MODEL"]
        lines.append(["search", "train", source, *flags, "--out", "again"])
        backend = contents.table.conditions.backend if contents.table else "onnxruntime"
        lines.append(["densenas", "export", BACKENDS[backend].FORMAT.command, "again"])
    return [shlex.join(map(str, line)) for line in lines]
