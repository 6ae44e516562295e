"""The record beside an exported file, and whether that file may be replaced."""

import hashlib
from pathlib import Path
from typing import ClassVar

from densenas.core.errors import DensenasError
from densenas.core.progress import ms_text
from densenas.core.sources.model_header import OperatingPoint, Preprocessing
from densenas.core.storage.records import Record, added, what_changed
from densenas.core.storage.run_folder import EXPORT_FORMAT, record_path
from densenas.export.interface import InputType
from densenas.latency.conditions import Conditions
from densenas.latency.measuring.measurement import Measurement
from densenas.train.run_images import ScoredOn
from densenas.train.tasks.results import Score


class Origin(Record):
    """What a file is made from. An engine only runs under the conditions in `built_for`."""

    graph_sha256: str
    batch_range: tuple[int, int] | None = None
    built_for: Conditions | None = None
    compute_capability: tuple[int, int] | None = None
    platform: str | None = None


class Export(Measurement):
    """`parity_error` is the RMS difference from torch, over the logits' variation.

    `exported_top1` or `exported_map50` is the file's own test score, in the runtime `scored_with`,
    on the images `scored_on`. So are its unknown images, its misses and its false alarms.

    `frame_ms` is the time from a decoded frame of `frame_size` to an answer, and
    `network_ms` the file's part of that. Decoding such a frame from JPEG takes `decode_ms` more.
    """

    FORMAT: ClassVar[str] = EXPORT_FORMAT

    path: str
    sha256: str
    origin: Origin
    table_hash: str | None
    trained: bool
    parity_error: float
    class_names: tuple[str, ...] | None
    preprocessing: Preprocessing | None
    exported_top1: float | None = None
    exported_map50: float | None = added(None)
    exported_unknown_percent: float | None = added(None)
    exported_missed_percent: float | None = added(None)
    exported_false_alarm_percent: float | None = added(None)
    operating_point: OperatingPoint | None = added(None)
    scored_with: str | None = None
    model_identity: str | None = None
    scored_on: ScoredOn | None = added(None)
    input_type: InputType = added("float")
    bgr: bool = added(False)
    frame_ms: float | None = None
    frame_size: tuple[int, int] | None = added(None)
    network_ms: float | None = added(None)
    decode_ms: float | None = added(None)

    @property
    def score(self) -> Score:
        return Score(self.exported_top1, self.exported_map50)

    @property
    def frame_notice(self) -> str | None:
        if not (self.frame_ms and self.network_ms and self.frame_ms > 2 * self.network_ms):
            return None
        fixes = []
        if self.input_type == "float":
            fixes.append("`densenas export --input uint8` normalises more quickly")
        if not self.conditions.frame_size:
            fixes.append("--frame-size makes the budget cover all of it")
        advice = f" {', and '.join(fixes)}." if fixes else ""
        return (
            f"The network is the smaller part: it takes {ms_text(self.network_ms)} of the "
            f"{ms_text(self.frame_ms)} from a frame to an answer.{advice}"
        )


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def earlier_export(
    path: Path, origin: Origin, point: OperatingPoint | None, force: bool
) -> Export | None:
    """The record of `path` if it already is this export. Refuses to lose anything else."""
    if force or not path.exists():
        return None
    found_sha256, cause = sha256(path.read_bytes()), "is not this export"
    old = Export.load(record_path(path)) if record_path(path).exists() else None
    if old and old.sha256 == found_sha256:
        if old.origin == origin:
            return old
        if not old.trained:
            return None  # Random weights are made again at will.
        before, now = (o.model_dump(exclude={"graph_sha256"}) for o in (old.origin, origin))
        changes = what_changed(before, now) or "its weights, batch size or precision differ"
        cause = f"was exported with different settings: {changes}"
        if old.operating_point != point:
            cause = "has another threshold for pass and reject than this export would have"
    elif found_sha256 == origin.graph_sha256:
        return None
    elif old:
        cause = "is damaged or was edited: it does not match the checksum in its record"
    raise DensenasError(f"{path} exists, and {cause}. Choose another --out, or use --force.")
