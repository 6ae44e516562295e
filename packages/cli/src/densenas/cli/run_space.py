"""The space that `densenas run` measures and searches."""

from densenas.cli import resolving
from densenas.cli.parents import choose_parent
from densenas.cli.sizing import size_for_budget
from densenas.core.errors import UnavailableError
from densenas.core.files import write_atomic
from densenas.core.parent_space import ParentSpace
from densenas.core.pretrained.fetching import is_pretrained
from densenas.core.progress import log
from densenas.core.run import RunFolder
from densenas.core.space import PARENTS, AnySpace, Space, load_space, preset_names
from densenas.latency.conditions import BackendSettings
from densenas.search.data.images import Data
from densenas.search.data.loading import fit_space, suitable_space
from densenas.search.engine.distributed import Distributed
from densenas.search.supernet.records import SearchPlan
from densenas.search.supernet.settings import SearchSettings

_NO_WEIGHTS = "The pretrained weights cannot be had, so this searches from scratch."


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

    def choose() -> AnySpace:
        started = (
            SearchPlan.load(run.search_settings).space
            if run.holds_search and not flags["force"]
            else None
        )
        if isinstance(started, ParentSpace) and name in (None, "pretrained", started.name):
            return fit_space(started, data).adapt(**shape)
        wanted = name or suitable_space(data)
        # The published recipe, and one channel, need a network of their own.
        scratch = "optimizer" in searching.given or shape["channels"] == 1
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
        if target is None:
            return found
        if isinstance(started, ParentSpace) and size is None:
            return found.at_sizes(started.input_sizes)
        others = PARENTS[1:] if source == "pretrained" else ()
        return choose_parent(found, others, data, target, size, settings, ranks.alone)

    def _dense(source: str, started: AnySpace | None) -> AnySpace:
        found = resolving.space(source, data, dict(shape))
        if size is not None or target is None:
            return found
        lighter = None
        if name in (None, "pretrained") and found.name != "small":
            lighter = load_space("small").adapt(found.input_size, found.channels, found.classes)
        if started:
            return (lighter if lighter and lighter.name == started.name else found).adapt(
                started.input_size
            )
        own_size = {(i.height, i.width) for i in data.train.probe()} == {found.input_size}
        assert isinstance(found, Space) and not isinstance(lighter, ParentSpace)
        return size_for_budget(
            found, target[1], settings, lighter, own_size or source not in preset_names()
        )

    return ranks.decide(choose)
