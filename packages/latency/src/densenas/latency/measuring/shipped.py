"""Exported files: finding the one that a run ships, checking one, and loading it."""

from dataclasses import dataclass
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader, Preprocessing
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.run_folder import RunFolder, export_record, record_path, warn_if_edited
from densenas.core.storage.tensor_headers import load_header, stored_identity
from densenas.latency.backends import BACKENDS, preferred_backend
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings, Conditions
from densenas.latency.tables.table import Table
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner


def is_exported(path: Path) -> bool:
    return any(path.suffix.lower() in kind.suffixes() for kind in BACKENDS.values())


def shipped_int8(run: RunFolder, backend: str | None, batch_size: int) -> Path | None:
    """The INT8 export of the run's present model for that backend, if the run holds one."""
    for path, stored in run.export_records.items():
        made_for = Conditions.parse(stored["conditions"], str(record_path(path)))
        if (
            path.exists()
            and stored.get("model_identity") == stored_identity(run.model)
            and (made_for.precision, made_for.batch_size) == ("int8", batch_size)
            and backend in (None, made_for.backend)
        ):
            return path
    return None


def check_whole(path: Path) -> None:
    """Runtimes run a file with zeroed weights, and report a cut one in their own jargon."""
    if not path.is_file():
        raise DensenasError(f"No file {path}. Check the path.")
    graph = {kind.FORMAT.suffix: kind.FORMAT for kind in BACKENDS.values()}.get(path.suffix.lower())
    if graph and graph.precisions_in(path) is None:
        raise DensenasError(f"{path} is truncated, damaged or not {graph.name}. Export it again.")
    warn_if_edited(path)


def _refuse_other_backend(path: Path, backend: Backend) -> None:
    if (suffix := path.suffix.lower()) not in backend.suffixes():
        flags = (
            f"--backend {kind.name}" + " --gpu 0" * ("CPU" not in kind.DEVICES)
            for kind in BACKENDS.values()
            if suffix in kind.suffixes()
        )
        raise DensenasError(
            f"The {backend.name} backend cannot run {path}. Add {', or '.join(flags)}."
        )


@dataclass(frozen=True)
class ShippedFile:
    """A graph or an engine. `input_size` is for one that takes any size.

    One with another size built in is refused, unless it `may_keep_size`.
    """

    path: Path
    input_size: InputSize = None
    may_keep_size: bool = False

    def _is_engine(self, backend: Backend) -> bool:
        return self.path.suffix.lower() == backend.ENGINE_SUFFIX

    def _graph(self, backend: Backend) -> bytes | Path:
        path, size, precision = self.path, self.input_size, backend.settings.precision
        _refuse_other_backend(path, backend)
        sized = None
        if not self._is_engine(backend):
            is_reduced = precision in ("fp16", "int8")
            if is_reduced and precision not in (backend.FORMAT.precisions_in(path) or ()):
                name = precision.upper()
                raise DensenasError(
                    f"{path} has no {name} weights, so it would not run in {name}. Export it in "
                    f"{name}, or add --precision fp32."
                )
            if size:
                sized = backend.FORMAT.at_size(
                    path, (size, size) if isinstance(size, int) else size
                )
        if size and not (sized or self.may_keep_size):
            raise DensenasError(f"{path} has its input size built in. Remove --input-size.")
        return sized or path

    def load(self, backend: Backend) -> Runner:
        graph = self._graph(backend)
        if self._is_engine(backend):
            return backend.runtime.load_engine(self.path.read_bytes())
        return backend.load_graph(graph)

    def profile(self, backend: Backend, frames: int) -> list[NodeTime]:
        graph = self._graph(backend)
        if self._is_engine(backend):
            return backend.runtime.profile_engine(self.path.read_bytes(), frames, backend.period_s)
        return backend.profile_graph(graph, frames)

    def load_budgeted(self, backend: Backend) -> Runner:
        """With a `frame_size`, the way to the file too, which its record describes."""
        path, runner, frame_size = self.path, self.load(backend), backend.settings.frame_size
        if frame_size is None:
            return runner
        if not (stored := export_record(path) or {}).get("preprocessing"):
            raise DensenasError(
                f"How {path} takes a frame is unknown, as it is untrained or has no record beside "
                "it. Measure it without --frame-size, and with a table that was built without it."
            )
        how = Preprocessing.parse(stored["preprocessing"], str(record_path(path)))
        return backend.from_frames(runner, how, frame_size, stored.get("input_type") == "uint8")

    def network(self) -> Architecture | None:
        """If it is an export of the model that lies beside it."""
        stored, model = export_record(self.path) or {}, RunFolder(self.path.parent).model
        if not (model.exists() and stored.get("model_identity") == stored_identity(model)):
            return None
        return load_header(model, ModelHeader).architecture

    def settings(
        self, table: Table | None, given: BackendSettings | None
    ) -> BackendSettings | None:
        """None for the table's own. What nobody has chosen follows the file."""
        settings, suffix = (
            given or (table.settings if table else BackendSettings()),
            self.path.suffix.lower(),
        )
        kind, was_named = (
            preferred_backend(settings),
            settings.backend not in (None, table and table.conditions.backend),
        )
        if suffix not in kind.suffixes() and not was_named:
            kind = next(one for one in BACKENDS.values() if suffix in one.suffixes())
            kept = settings.model_dump(include={"batch_size", "threads", "frame_size", "fps"})
            gpu = None if "CPU" in kind.DEVICES else settings.gpu or 0
            settings = BackendSettings(**kept, backend=kind.name, gpu=gpu)
        elif table:
            return given
        is_int8 = suffix == kind.FORMAT.suffix and "int8" in (
            kind.FORMAT.precisions_in(self.path) or ()
        )
        on_cpu = settings.gpu is None and "CPU" in kind.INT8_FORMS
        return settings.replace(precision="int8") if is_int8 and on_cpu else settings
