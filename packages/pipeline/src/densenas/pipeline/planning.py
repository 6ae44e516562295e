"""From flags, images, a device and a run's folder to its plan."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from densenas.core.errors import log
from densenas.core.memory import keeping_freed_memory
from densenas.core.networks.modules import build_network
from densenas.core.sources.pretrained.hub import HubError
from densenas.core.sources.spaces import PARENTS, load_space, with_weights_of
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.dense import BOXES, load_preset
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.data.sources import fit_space, preset_for
from densenas.latency.backends import open_backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.pace import network_timer
from densenas.latency.tables.table import Table
from densenas.latency.tables.work import reference_networks
from densenas.pipeline.plan import Limits, RunPlan, decide
from densenas.search.outline import Brief
from densenas.search.records import SearchPlan
from densenas.search.scouting import scouted
from densenas.search.settings import SearchSettings
from densenas.search.stage import start_again
from densenas.train.engine.distributed import Distributed
from densenas.train.records import TrainSettings
from densenas.train.run import Run

_TIMING_S, _TIMED_BATCH = 0.3, 8
# A network that takes this share of a budget surely meets it. At a pace, its slow frames count.
_SURE_SHARE, _SURE_PACED_SHARE = 0.85, 0.65


@dataclass(frozen=True)
class Flags:
    """Those that a plan depends on. `shape` is the input size, the channels and the classes."""

    space: StrPath | None
    shape: tuple[InputSize, int | None, int | None]
    searching: SearchSettings
    training: TrainSettings
    backend: BackendSettings
    table: Table | None
    margin_percent: float | None
    limits: Limits
    inspects: bool

    def key(self, run: Run) -> str:
        recipes = [sorted(each.given.items()) for each in (self.searching, self.training)]
        device = self.table.content_hash if self.table else self.backend
        asked = self.space, self.shape, recipes, device, self.margin_percent, self.limits
        return short_hash(f"{asked} {self.inspects} {run.data.train.fingerprint}")


def plan_for(run: Run, flags: Flags) -> RunPlan:
    """A run that has begun keeps its plan, unless that was cut short and there is more time now."""
    folder = run.folder
    stored = RunPlan.load(folder.plan) if folder.plan.exists() and not run.force else None
    has_begun = not run.force and (folder.holds_search or RunFolder(folder.teacher).holds_training)
    if has_begun and not (stored and stored.gains_from(flags.limits.max_minutes)):
        return _continued(run, flags, stored)
    is_file = flags.space and Path(flags.space).is_file()  # It may have been edited since.
    if stored and stored.asked == flags.key(run) and not is_file:
        return stored
    plan = _resolved(run, _with_effort(run, flags)).replace(asked=flags.key(run))
    if has_begun:
        start_again(run)
    folder.notice.unlink(missing_ok=True)
    plan.save(folder.plan)
    log.info("%s", "\n".join(plan.lines()))
    return plan


def _continued(run: Run, flags: Flags, stored: RunPlan | None) -> RunPlan:
    """With the space that the flags now mean, so that the search can name what has changed."""
    begun, data = SearchPlan.load(run.folder.search_settings), run.data
    space = begun.space.adapt(classes=len(data.class_names))
    if flags.table:
        space = _first_space(run, flags)[0]
    elif flags.space in (None, "pretrained", space.name):
        space = space.adapt(*flags.shape)
    elif (named := _first_space(run, flags)[0]).name != space.name or not named.parent_name:
        space = named if flags.shape[0] else named.at_sizes(space.sizes)
    else:
        space = space.adapt(*flags.shape)
    # `search run --force` may have replaced the search that the stored plan was for.
    return (stored or RunPlan(space=space)).replace(space=space, subnets=begun.subnets)


def _with_effort(run: Run, flags: Flags) -> Flags:
    """A GPU has time for more."""
    recipes = flags.searching, flags.training
    if run.ranks.device.type == "cpu" or any(each.has_a_length for each in recipes):
        return flags
    log.info("On a GPU, the default is --effort thorough.")
    return replace(flags, searching=flags.searching.replace(effort="thorough"))


def _first_space(run: Run, flags: Flags) -> tuple[AnySpace, Sequence[str]]:
    """What was asked for, or else a parent for photos. And the spaces that may take its place."""
    name, others, preset = flags.space, tuple[str, ...](), preset_for(run.data)
    if table := flags.table:
        return with_weights_of(name, table.space) if name else table.space, others
    # The published recipe, and one channel, need a network of their own.
    from_scratch = flags.searching.given.get("optimizer") == "sgd" or flags.shape[1] == 1
    if name is None and (from_scratch or preset == "small"):
        name, others = preset, ("small",)
    elif name in (None, "pretrained"):
        name, others = "pretrained", PARENTS[1:]
    return fit_space(load_space(name or preset), run.data).adapt(*flags.shape), others


def _spaces_to_scout(run: Run, flags: Flags, first: AnySpace) -> list[AnySpace]:
    """For a detector with a budget, unless a table or another space was given."""
    if not (first.finds_boxes and flags.searching.target) or flags.table:
        return []
    if flags.space not in (None, BOXES):
        return []
    boxes = fit_space(load_preset(BOXES), run.data).adapt(*flags.shape)
    return [boxes, first] if first.parent_name else [boxes]


def _resolved(run: Run, flags: Flags) -> RunPlan:
    try:
        with ExitStack() as stack:
            first, others = _first_space(run, flags)
            brief, limits = _timed(run, flags, first, others, stack)
            if spaces := _spaces_to_scout(run, flags, first):
                first, scouting_s = scouted(spaces, brief, limits.detectors_s)
                limits = replace(limits, scouting_s=scouting_s)
                if not first.parent_name:
                    brief = replace(brief, input_size=first.input_size)
            return decide(first, brief, limits)
    except HubError as error:
        raise HubError(
            f"This run needs pretrained weights. {error}\n--space also takes a network that you "
            f"have downloaded before. `--space {preset_for(run.data)}` searches from scratch, "
            "which needs no weights, but is far less accurate on varied photos."
        ) from None


def _timed(
    run: Run, flags: Flags, first: AnySpace, others: Sequence[str], stack: ExitStack
) -> tuple[Brief, Limits]:
    """With the table's latencies, or else with the device's own, until the `stack` is closed."""
    table, limits = flags.table, flags.limits
    share = _SURE_PACED_SHARE if limits.fps else _SURE_SHARE
    brief = partial(
        Brief,
        run,
        image_s=partial(image_s, ranks=run.ranks),
        searching=flags.searching,
        training=flags.training,
        others=others,
        input_size=flags.shape[0],
        sure_share=share * (1 - (flags.margin_percent or 0) / 100),
        inspects=flags.inspects,
    )
    if table:
        return brief(table.total_ms, int8_form=table.conditions.int8_form, has_table=True), limits
    timer = network_timer(backend := stack.enter_context(open_backend(flags.backend)))

    @cache
    def latency_ms(network: Architecture) -> float:
        return timer.time_ms(network.shipped, _TIMING_S, at_least=1)

    latency_ms(reference_networks(first.for_int8(backend.int8_form))[0])
    limits = replace(limits, loading_s_per_layer=timer.loading_s_per_layer)
    return brief(latency_ms, int8_form=backend.int8_form), limits


def image_s(network: Architecture, ranks: Distributed) -> float:
    """The time to train on one image: forward and backward through all layers."""
    with torch.random.fork_rng(devices=[]):
        module = ranks.place(build_network(network))
    images = torch.ones(_TIMED_BATCH, *network.input_shape, device=ranks.device)
    times_s = []
    with keeping_freed_memory():  # As a training does.
        for _ in range(3):  # The first step chooses kernels.
            began_s = time.perf_counter()
            (loss := module(images.contiguous(memory_format=ranks.memory_format)).sum()).backward()
            float(loss.detach())  # This waits for a GPU.
            times_s.append(time.perf_counter() - began_s)
    return min(times_s) / (_TIMED_BATCH * ranks.size)
