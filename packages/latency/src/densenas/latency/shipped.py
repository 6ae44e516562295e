"""The file that a run ships."""

from pathlib import Path

from densenas.core.files import read_json
from densenas.core.run import RunFolder
from densenas.core.tensor_files import stored_identity
from densenas.latency.conditions import Conditions


def shipped_int8(run: RunFolder, backend: str | None, batch_size: int) -> Path | None:
    """The INT8 export of the run's present model for that backend, if the run holds one."""
    for record in sorted(
        [*run.path.glob("*.engine.json"), *run.path.glob("*.onnx.json")],
        key=lambda p: (not p.name.startswith("model."), p.name),
    ):
        stored, path = read_json(record), record.with_suffix("")
        made_for = Conditions.parse(stored["conditions"], str(record))
        if (
            path.exists()
            and stored.get("model_identity") == stored_identity(run.model)
            and (made_for.precision, made_for.batch_size) == ("int8", batch_size)
            and backend in (None, made_for.backend)
        ):
            return path
    return None
