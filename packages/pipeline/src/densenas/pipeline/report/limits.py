"""Whether the budget is what limits the accuracy, and if it is not, what does."""

import math
import shlex
from collections.abc import Iterator

import numpy as np
from scipy.special import stdtrit

from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import side_of
from densenas.data.readers.reader import some
from densenas.latency.backends import BACKENDS
from densenas.pipeline.report.contents import RunContents
from densenas.search.records import Rung
from densenas.train.tasks.results import Trained

_FEWEST_BATCHES = 3
_ROOM_TO_SPARE = 0.8
# A network that makes under this share of its test errors on training images has learnt those.
_LEARNT_SHARE = 0.5
_WEAKEST_CLASSES = 3


def as_good(rung: Rung, top: Rung) -> bool:
    """Within noise. The loss counts too, as it tells apart two that get nearly all right."""
    gaps = np.subtract(rung.losses, top.losses)
    if len(gaps) < _FEWEST_BATCHES:
        return False
    loss_noise = stdtrit(len(gaps) - 1, 0.95) * gaps.std(ddof=1) / math.sqrt(len(gaps))
    percent = top.figure()
    noise = 2 * math.sqrt(percent * (100 - percent) / top.images)
    return bool(gaps.mean() <= loss_noise and percent - rung.figure() <= noise)


def _commands(contents: RunContents, target_ms: float) -> str:
    assert contents.table
    run, target = contents.run.path, f"{target_ms:.3g}"
    network, folder = (str(contents.run.derived / f"{target}ms{end}") for end in (".json", ""))
    kind = BACKENDS[contents.table.conditions.backend]
    commands = [
        ["search", "derive", str(run), "--target-ms", target],
        ["search", "train", network, "--out", folder],
        ["densenas", "export", kind.ENGINE_COMMAND or kind.FORMAT.command, folder],
    ]
    return " && ".join(map(shlex.join, commands))


def _other_limit(contents: RunContents, train: Trained) -> str:
    if (on_training := train.figure("training_{}")) is None or train.percent == 100:
        return ""
    scores = (
        f"Its {train.metric} is {on_training:.0f}% on its training images, and "
        f"{train.percent:.0f}% on the test images"
    )
    if 100 - on_training > _LEARNT_SHARE * (100 - train.percent):
        timed = contents.train_plan and contents.train_plan.settings.max_minutes
        longer = "more --max-minutes" if timed else "--effort thorough"
        return f"{scores}, so the training limits it. Give {longer}, and check the labels."
    known = {name: recall for name, recall in train.recall.items() if recall is not None}
    weakest = [name for name in sorted(known, key=known.__getitem__) if known[name] < train.percent]
    above_all = f", above all of {some(weakest[:_WEAKEST_CLASSES])}" if weakest else ""
    return f"{scores}, so the images limit it. Add more varied ones{above_all}."


def _has_room_to_spare(contents: RunContents, target_ms: float) -> bool:
    plan, search = contents.search_plan, contents.search
    if not (plan and search and search.predicted_ms and isinstance(plan.space, ParentSpace)):
        return False
    found = search.architecture
    is_whole = found.same_body(plan.space.parent(found.input_size))
    is_largest = side_of(found.input_size) >= side_of(plan.space.input_size)
    return is_whole and is_largest and search.predicted_ms <= _ROOM_TO_SPARE * target_ms


def what_limits(contents: RunContents) -> Iterator[str]:
    """Nothing, if a larger budget would be likely to help."""
    train, search = contents.train, contents.search
    if not (train and search and search.target and contents.table):
        return
    faster = [rung for rung in contents.ladder[1:] if as_good(rung, contents.ladder[0])]
    if not (faster or _has_room_to_spare(contents, search.target)):
        return
    why = "" if faster else ", since the whole parent fits it at the largest input"
    other = _other_limit(contents, train)
    yield f"The budget is not what limits the accuracy{why}. {other}".strip()
    if faster:
        # Rungs lie a little under the halves of the target.
        target_ms = search.target / 2 ** round(math.log2(search.target / faster[0].budget))
        yield (
            f"A network for {target_ms:.3g} ms did as well on the {faster[0].images:,} validation "
            f"images, within their noise. To ship that one, run `{_commands(contents, target_ms)}`"
        )
