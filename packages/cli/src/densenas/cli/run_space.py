"""The space that `densenas run` measures and searches."""

from pathlib import Path
from typing import ClassVar

from densenas.cli import resolving
from densenas.cli.parents import choose_parent
from densenas.cli.sizing import size_for_budget
from densenas.core.errors import UnavailableError
from densenas.core.files import Document, short_hash, write_atomic
from densenas.core.parent_space import ParentSpace
from densenas.core.pretrained.fetching import is_pretrained
from densenas.core.progress import log
from densenas.core.run import RunFolder
from densenas.core.space import PARENTS, AnySpace, Space, load_space, preset_names
from densenas.latency.conditions import BackendSettings
from densenas.search.data.dataset import Data
from densenas.search.data.loading import suitable_space
from densenas.search.engine.distributed import Distributed
from densenas.search.supernet.records import SearchPlan
from densenas.search.supernet.settings import SearchSettings

_NO_WEIGHTS = "The pretrained weights cannot be had, so this searches from scratch."


class ChosenSpace(Document):
    """A choice rests on timings, which differ the next time. So it is kept, with its question."""

    FORMAT: ClassVar[str] = "densenas-chosen-space"

    asked: str
    space: AnySpace


def _is_papers(settings: SearchSettings) -> bool:
    return settings.given.get("optimizer") == "sgd"


def space_for_run(
    name: str | None,
    data: Data,
    flags: resolving.Flags,
    searching: SearchSettings,
    settings: BackendSettings | None,
    out: str,
) -> AnySpace:
    """What the flags name, or else `pretrained` for photos; at sizes that suit the target.

    Takes the shape flags out of `flags`. A run that has begun keeps its space.
    """
    run, size, ranks = (
        RunFolder(out),
        flags["input_size"],
        Distributed.join(flags["device"], flags["workers"]),
    )
    shape = {key: flags.pop(key) for key in ("input_size", "channels", "classes")}
    settings, target = settings or BackendSettings(), searching.target

    asked = short_hash(
        f"{name} {shape} {target} {settings!r} {_is_papers(searching)} {data.train.fingerprint}"
    )

    def kept_or_chosen() -> AnySpace:
        # One that gave way to a search from scratch is asked again, in case the hub is back.
        if run.chosen_space.exists() and not (
            flags["force"] or run.holds_search or run.notice.exists()
        ):
            kept = ChosenSpace.load(run.chosen_space)
            if kept.asked == asked and not (name and Path(name).is_file()):
                return kept.space
        ChosenSpace(asked=asked, space=(space := choose())).save(run.chosen_space)
        return space

    def choose() -> AnySpace:
        # An earlier release kept no choice, but its plan has one once the parent is fine-tuned.
        taught = RunFolder(run.teacher).holds_training and not run.chosen_space.exists()
        started = (
            SearchPlan.load(run.search_settings).space
            if run.search_settings.exists() and (run.holds_search or taught) and not flags["force"]
            else None
        )
        if isinstance(started, ParentSpace) and name in (None, "pretrained", started.name):
            return started.adapt(classes=len(data.class_names)).adapt(**shape)
        wanted = name or suitable_space(data)
        # The published recipe, and one channel, need a network of their own.
        scratch = _is_papers(searching) or shape["channels"] == 1
        if name == "pretrained" or not (name or started or scratch or wanted == "small"):
            try:
                return _from_parent("pretrained")
            except UnavailableError as error:
                log.warning("%s %s", _NO_WEIGHTS, error)
                write_atomic(run.notice, f"{_NO_WEIGHTS} {error}".encode())
                wanted = suitable_space(data)
        elif is_pretrained(wanted):
            return _from_parent(wanted, started)
        return _dense(wanted, started)

    def _from_parent(source: str, started: AnySpace | None = None) -> AnySpace:
        found = resolving.space(source, data, dict(shape))
        assert isinstance(found, ParentSpace)
        run.notice.unlink(missing_ok=True)
        if isinstance(started, ParentSpace) and size is None:
            return found.at_sizes(started.input_sizes)
        if target is None:
            return found
        others = PARENTS[1:] if source == "pretrained" else ()
        return choose_parent(found, others, data, target, size, settings, ranks.alone)

    def _dense(source: str, started: AnySpace | None) -> AnySpace:
        found = resolving.space(source, data, dict(shape))
        if size is not None or not (target or started):
            return found
        lighter = None
        if name in (None, "pretrained") and found.name != "small":
            lighter = load_space("small").adapt(found.input_size, found.channels, found.classes)
        if started:
            return (lighter if lighter and lighter.name == started.name else found).adapt(
                started.input_size
            )
        assert target is not None
        own_size = {(i.height, i.width) for i in data.train.probe()} == {found.input_size}
        assert isinstance(found, Space) and not isinstance(lighter, ParentSpace)
        return size_for_budget(
            found, target[1], settings, lighter, own_size or source not in preset_names()
        )

    return ranks.decide(kept_or_chosen)
