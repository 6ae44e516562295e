"""What a user asks to have timed: a file, or a network that is written for the purpose."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from densenas.core.errors import log
from densenas.core.ops.layers import Segment
from densenas.core.sources.model_header import ModelHeader, Preprocessing
from densenas.core.sources.resolve import find_source
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.measuring.layers import layer_times
from densenas.latency.measuring.measurement import Measurement, predicted_if_priced
from densenas.latency.measuring.shipped import ShippedFile, check_whole, is_exported, shipped_int8
from densenas.latency.measuring.steady_state import frame_times
from densenas.latency.measuring.verdict import Target
from densenas.latency.tables.table import Table, size_for, table_of
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner

_STAND_IN = (
    "The run holds no INT8 file for these conditions, so this is the time with every layer in "
    "INT8. An exported file may keep some in FP32, and be slower: give that file to `latency "
    "measure`."
)
_PROFILED_FRAMES, _FEWEST_PROFILED_FRAMES, _PROFILING_S = 60, 6, 2.0


class _Timed(Protocol):
    def load(self, backend: Backend) -> Runner: ...

    def load_budgeted(self, backend: Backend) -> Runner: ...

    def profile(self, backend: Backend, frames: int) -> list[NodeTime]: ...


@dataclass(frozen=True)
class _Unexported:
    network: Segment
    how: Preprocessing | None

    def load(self, backend: Backend) -> Runner:
        return backend.load(self.network)

    def load_budgeted(self, backend: Backend) -> Runner:
        return backend.load_budgeted(self.network, self.how)

    def profile(self, backend: Backend, frames: int) -> list[NodeTime]:
        return backend.profile_network(self.network, frames)


@dataclass(frozen=True)
class Subject:
    """`settings` are None for the table's own. `network` is known for one of ours.

    `run` keeps the measurement. With `stands_in`, the file that a run would ship may be slower.
    """

    timed: _Timed
    table: Table | None
    settings: BackendSettings | None
    network: Architecture | None
    run: RunFolder | None = None
    stands_in: bool = False

    @cached_property
    def predicted_ms(self) -> float | None:
        return predicted_if_priced(self.network, self.table) if self.network else None

    def with_layers(self, found: Measurement, backend: Backend) -> Measurement:
        assert found.measured_ms
        timed, total_ms = self.timed, found.measured_ms
        if backend.settings.frame_size:
            both = timed.load(backend), timed.load_budgeted(backend)
            total_ms = frame_times(backend, *both, None, total_ms, _PROFILING_S).network_ms
        fitting = int(_PROFILING_S / max(total_ms / 1e3, backend.period_s))
        nodes = timed.profile(backend, max(min(fitting, _PROFILED_FRAMES), _FEWEST_PROFILED_FRAMES))
        table = self.table if found.predicted_ms else None
        layers = layer_times(nodes, backend.PROFILES_IN_ORDER, total_ms, self.network, table)
        return found.replace(layers=layers)

    def judged(self, found: Measurement, target: Target | None) -> Measurement:
        found = found.judged(target, self.table)
        if not self.stands_in:
            return found
        log.warning("%s", _STAND_IN)
        return found.replace(budget="not confirmed", budget_note=_STAND_IN) if target else found


def _file(file: ShippedFile, table: Table | None, given: BackendSettings | None) -> Subject:
    check_whole(file.path)
    settings = file.settings(table, given)
    # A table of another runtime has nothing to say about it.
    is_apart = table and settings and settings.backend != (given or table.settings).backend
    return Subject(file, None if is_apart else table, settings, file.network())


def subject_of(
    source: StrPath | Architecture,
    table: Table | None,
    settings: BackendSettings | None,
    input_size: InputSize,
    among_others: bool = False,
) -> Subject:
    """For a run in INT8 it is the exported file, since that may keep some layers in FP32."""
    if not isinstance(source, Architecture) and is_exported(Path(source)):
        return _file(ShippedFile(Path(source), input_size, among_others), table, settings)
    found = size_for(find_source(source), table, input_size)
    network, table = found.architecture, table or table_of(found.home)
    wanted = settings or (table.conditions if table else BackendSettings())
    is_int8_model = wanted.precision == "int8" and found.model_path and not found.resized
    home = found.home if is_int8_model else None
    if home and (shipped := shipped_int8(home, wanted.backend, wanted.batch_size)):
        return Subject(ShippedFile(shipped), table, settings, network, found.run)
    # A network that is yet to be trained will get a novelty. A model has it or not.
    how, has_novelty = None, not (found.pretrained or found.model_path)
    if found.model_path and found.model_path.suffix == ".safetensors" and not found.pretrained:
        header = load_header(found.model_path, ModelHeader)
        how = header.preprocessing.replace(input_size=network.input_size)
        has_novelty = header.has_novelty and not found.resized
    timed = _Unexported(network.shipped if has_novelty else network.whole, how)
    stands_in = bool(home and any(home.path.glob("int8-*.safetensors")))
    run = None if stands_in else found.run
    return Subject(timed, table, settings, network, run, stands_in)
