"""What `densenas run` does: it chooses the space, shares out the time, and runs the stages."""

import time
from collections.abc import Sequence

from densenas.core.errors import DensenasError, log
from densenas.core.sources.spaces import with_weights_of
from densenas.core.spaces.architecture import InputSize
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.core.time_limits import DENSE_SEARCH_SHARE
from densenas.latency.conditions import BackendSettings
from densenas.latency.tables.table import Table
from densenas.pipeline.spaces import SpaceRequest, space_for_run
from densenas.pipeline.stages import PipelineResult, check_given_models, run_pipeline
from densenas.search.data.dataset import Data
from densenas.search.data.loading import load_data
from densenas.search.engine.distributed import Distributed, choose_device
from densenas.search.methods import method_for
from densenas.search.supernet.settings import SearchSettings
from densenas.search.training.onnx_network import OnnxFile
from densenas.search.training.settings import TrainSettings

_QUICK_TABLE_S = 25.0


def run(
    data: StrPath | Data,
    target_ms: float | tuple[float, float] | None = None,
    out: StrPath = "run",
    *,
    backend: BackendSettings | None = None,
    table: Table | None = None,
    space: StrPath | None = None,
    input_size: InputSize = None,
    channels: int | None = None,
    classes: int | None = None,
    search_settings: SearchSettings | None = None,
    train_settings: TrainSettings | None = None,
    max_minutes: float | None = None,
    teacher: StrPath | OnnxFile | None = None,
    rival: StrPath | OnnxFile | None = None,
    more_gpus: Sequence[int] = (),
    max_seconds: float | None = None,
    margin_percent: float | None = None,
    measure: bool = True,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
) -> PipelineResult:
    """From images and a budget to a trained, exported network. The same call continues a run.

    Args:
        data: The images, or what `load_data` takes.
        target_ms: The latency budget for one batch, or a range of them.
        out: The run's folder.
        backend: What to measure with. By default, the best runtime that is installed, on the CPU.
            For another device, make the call inside `latency.measuring_on`.
        table: A table to use, instead of choosing a space and measuring it.
        space: What `load_space` takes. By default, one is chosen for the images and the budget.
            With a `table`, other weights for its parent.
        input_size: One side, or (height, width). By default, the budget decides.
        channels: 1 for grey, 3 for colour. By default, those of the images.
        classes: Of the deployed network. By default, those of the images.
        search_settings: The search's recipe.
        train_settings: The training's recipe.
        max_minutes: The time for the whole run, with its table.
        teacher: A model for the winner to learn from, in place of its fine-tuned parent.
        rival: A model, a checkpoint or an ONNX file for the report to show as the one to beat.
        more_gpus: Further cards, identical to the first, that share the work.
        max_seconds: The time to spend on sampling. By default it follows the amount of work.
        margin_percent: How far under the target to stay. By default 0 when measuring, and
            otherwise the table's stated error.
        measure: Time networks if the table's device is at hand.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.

    Returns:
        Each stage's result, the files written, and the warnings.

    Raises:
        DensenasError: A stage refuses its input, or `table` is given with what it already sets.
    """
    deadline_s = max_minutes and time.monotonic() + 60 * max_minutes
    searching, training = search_settings or SearchSettings(), train_settings or TrainSettings()
    searching = (
        searching if target_ms is None else searching.replace(target=target_ms, cost_weight=None)
    )
    data, shape = load_data(data), (input_size, channels, classes)
    check_given_models(teacher, rival, data)
    searching = _with_effort(searching, training, RunFolder(out), device)
    if searching.effort == "quick":
        max_seconds = max_seconds or _QUICK_TABLE_S
    if table:
        given = {"input_size": input_size, "channels": channels, "classes": classes}
        _refuse_clashes(table, [key for key, value in given.items() if value], backend)
        chosen = with_weights_of(space, table.space) if space else table.space
    else:
        ranks = Distributed.join(device, workers)
        request = SpaceRequest(
            space, shape, data, searching, backend or BackendSettings(), deadline_s
        )
        chosen = ranks.decide(lambda: space_for_run(request, RunFolder(out), ranks.alone, force))
    if max_minutes:
        searching = searching.replace(max_minutes=method_for(chosen).TIME_SHARE * max_minutes)
        training = training.replace(max_minutes=(1 - DENSE_SEARCH_SHARE) * max_minutes)
    return run_pipeline(
        *(table or chosen, data, out, searching, training, backend),
        teacher=teacher,
        rival=rival,
        parent=space if table else None,
        more_gpus=more_gpus,
        max_seconds=max_seconds,
        margin_percent=margin_percent,
        measure=measure,
        device=device,
        workers=workers,
        force=force,
        deadline_s=deadline_s,
    )


def _with_effort(
    searching: SearchSettings, training: TrainSettings, run: RunFolder, device: str | None
) -> SearchSettings:
    """A GPU has time for more. A run that has begun keeps its own, and a training its search's."""
    chosen = any(
        one.given.get(key) for one in (searching, training) for key in ("effort", "epochs", "steps")
    )
    begun = run.holds_search or RunFolder(run.teacher).holds_training
    if chosen or begun or choose_device(device, 0).type == "cpu":
        return searching
    log.info("On a GPU, the default is --effort thorough.")
    return searching.replace(effort="thorough")


def _refuse_clashes(table: Table, clashes: list[str], backend: BackendSettings | None) -> None:
    clashes += [
        key
        for key, value in backend or ()
        if key not in ("gpu", "int8_form") and value not in (None, getattr(table.settings, key))
    ]
    if clashes:
        named = " and ".join(f"--{key.replace('_', '-')}" for key in clashes)
        raise DensenasError(
            f"--lut already sets the space and the backend. Remove {named}, or remove --lut."
        )
