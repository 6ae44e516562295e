"""Exported files: finding the one that a run ships, checking one, and loading it."""

from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.architecture import InputSize
from densenas.core.storage.run_folder import RunFolder, export_record, record_path, warn_if_edited
from densenas.core.storage.tensor_headers import stored_identity
from densenas.latency.backends import BACKENDS
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import Conditions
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
    graph = {kind.FORMAT.suffix: kind.FORMAT for kind in BACKENDS.values()}.get(path.suffix.lower())
    if graph and graph.precisions_in(path) is None:
        raise DensenasError(f"{path} is truncated, damaged or not {graph.name}. Export it again.")
    warn_if_edited(path)


def load_file(path: Path, backend: Backend, input_size: InputSize = None) -> Runner:
    """`input_size` is for a graph that takes any size."""
    suffix, precision = path.suffix.lower(), backend.settings.precision
    if suffix not in backend.suffixes():
        flags = (
            f"--backend {kind.name}" + " --gpu 0" * ("CPU" not in kind.DEVICES)
            for kind in BACKENDS.values()
            if suffix in kind.suffixes()
        )
        raise DensenasError(
            f"The {backend.name} backend cannot run {path}. Add {', or '.join(flags)}."
        )
    if suffix == backend.ENGINE_SUFFIX:
        if input_size:
            raise DensenasError(f"{path} has its input size built in. Remove --input-size.")
        return backend.runtime.load_engine(path.read_bytes())
    is_reduced = precision in ("fp16", "int8")
    if is_reduced and precision not in (backend.FORMAT.precisions_in(path) or ()):
        name = precision.upper()
        raise DensenasError(
            f"{path} has no {name} weights, so it would not run in {name}. Export it in {name}, or "
            "add --precision fp32."
        )
    size = (input_size, input_size) if isinstance(input_size, int) else input_size
    return backend.load_graph(backend.FORMAT.at_size(path, size) if size else path)


def load_budgeted_file(path: Path, backend: Backend, input_size: InputSize = None) -> Runner:
    """With a `frame_size`, the way to the file too, which its record describes."""
    runner, frame_size = load_file(path, backend, input_size), backend.settings.frame_size
    if frame_size is None:
        return runner
    if not (stored := export_record(path) or {}).get("preprocessing"):
        raise DensenasError(
            f"How {path} takes a frame is unknown, as it is untrained or has no record beside it. "
            "Measure it without --frame-size, and with a table that was built without it."
        )
    how = Preprocessing.parse(stored["preprocessing"], str(record_path(path)))
    return backend.from_frames(runner, how, frame_size, stored.get("input_type") == "uint8")
