"""A graph in one self-contained file, which runs on any device."""

from pathlib import Path
from typing import Any

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.graphs.quantization import (
    Int8Form,
    overflow_notice,
    portable_form,
    weight_levels,
)
from densenas.core.storage.run_folder import export_record
from densenas.core.storage.writing import StrPath
from densenas.export.examples.templates import write_examples
from densenas.export.record import Export, Origin, earlier_export, sha256
from densenas.export.source import ExportSource, Findings, Infers
from densenas.latency.backends import BACKENDS, preferred_backend
from densenas.latency.backends.formats import GraphFormat
from densenas.latency.conditions import BackendName, BackendSettings, Conditions
from densenas.latency.hosts import current_host, working_on
from densenas.latency.hosts.base import ThisHost
from densenas.latency.measuring.devices import AwayError, backend_for
from densenas.latency.measuring.measurement import Measurement, not_measured, predicted_only
from densenas.latency.tables.table import Table
from densenas.latency.timing.machine import is_installed, sums_overflow
from densenas.latency.timing.runner import joined


def _settings_for(
    kind: GraphFormat, table: Table | None, given: BackendSettings | None
) -> BackendSettings | None:
    """None for the table's own. A table of a backend with other files lends only its sizes."""
    settings = given or (table.settings if table else BackendSettings())
    if preferred_backend(settings).FORMAT.suffix == kind.suffix:
        if given and table and given.int8_form is None:
            return given.replace(int8_form=table.settings.int8_form)
        return given
    if settings.backend not in (None, table and table.conditions.backend):
        raise DensenasError(
            f"The {settings.backend} backend runs no {kind.name} files. Remove --backend."
        )
    name = next(name for name, one in BACKENDS.items() if kind.suffix in one.suffixes())
    kept = settings.model_dump(include={"batch_size", "threads", "frame_size", "fps"})
    precision = "int8" if settings.precision == "int8" else "fp32"
    return BackendSettings(**kept).replace(backend=name, precision=precision)


def export_graph(
    kind: GraphFormat, dynamic_batch: bool, exported: ExportSource, out: StrPath | None, force: bool
) -> Export:
    table, path = exported.table, Path(out) if out else exported.default_path(kind.suffix)
    settings = _settings_for(kind, table, exported.settings)
    wanted = settings or (table.conditions if table else BackendSettings())
    form = _int8_form(wanted, None if force else export_record(path))
    batch_size = None if dynamic_batch else wanted.batch_size
    graph = exported.graph(kind, batch_size, wanted.precision, form)
    stored = None if force or not path.is_file() else export_record(path)
    if stored and stored.get("sha256") == sha256(content := path.read_bytes()):
        graph = content if kind.same_graph(content, graph) else graph
    if notice := overflow_notice(path.name, form):
        log.warning("%s", notice)
    origin = Origin(graph_sha256=sha256(graph))
    old = earlier_export(path, origin, exported.operating_point, force)
    if old and exported.is_scored(old) and _keeps_its_time(old, exported, settings):
        result = exported.judged(old.replace(path=str(path)))
    else:
        timed, findings = _examined(kind, graph, form, exported, wanted, settings)
        timed = timed.replace(conditions=timed.conditions.in_form(form))
        result = exported.store(path, graph, origin, timed, findings)
    if exported.model:
        write_examples(result, exported.model, kind)
    return result


def _keeps_its_time(old: Export, exported: ExportSource, settings: BackendSettings | None) -> bool:
    """Unless it can now be timed for the first time, or other conditions are asked for."""
    if settings is None and exported.is_timed(old):
        return True
    try:
        with backend_for(exported.table, settings) as backend:
            then, now = old.conditions, backend.conditions
    except AwayError:
        return True
    return exported.is_timed(old) and not (then.differences(now) or then.frame_differences(now))


def _int8_form(
    wanted: BackendSettings | Conditions, earlier: dict[str, Any] | None
) -> Int8Form | None:
    """8-bit weights are only written when they are asked for. A finished file keeps its own."""
    settings = wanted.settings(0) if isinstance(wanted, Conditions) else wanted
    kept = earlier and Conditions.parse(earlier["conditions"], "The export's record").int8_form
    if kept and settings.precision == "int8" and not settings.int8_form:
        settings = settings.replace(int8_form=portable_form(kept))
    form = preferred_backend(settings).int8_form_for(settings)
    return kept if kept and portable_form(kept) == form else form


def _examined(
    kind: GraphFormat,
    graph: bytes,
    form: Int8Form | None,
    exported: ExportSource,
    wanted: BackendSettings | Conditions,
    settings: BackendSettings | None,
) -> tuple[Measurement, Findings]:
    """A device that was named also checks and scores the file: it may compute differently."""
    table, batch_size, measure = exported.table, wanted.batch_size, exported.measure
    remote = not current_host().IS_THIS_PROCESS

    def checked_here() -> Findings:
        # The CPU has no TF32, so such a file must meet the tolerance of FP32 there.
        precision = "fp32" if wanted.precision == "tf32" else wanted.precision
        runtime, infer = _on_cpu(kind, graph, batch_size, wanted.backend, form)
        return exported.checked(infer, batch_size, precision, runtime)

    if isinstance(wanted, Conditions) and not (measure or remote):
        return not_measured(wanted, exported.predicted_ms), checked_here()
    try:
        opened = backend_for(table, settings)
    except AwayError as away:
        assert table is not None
        log.info("Predicted only: %s", away)
        return predicted_only(table, exported.predicted_ms, str(away)), checked_here()
    with opened as backend:
        findings = {} if remote else checked_here()
        if not (measure or remote):
            return not_measured(backend.conditions, exported.predicted_ms), findings
        runner = backend.load_exported(graph, exported.whole)
        try:
            if remote:
                runtime = f"{backend.name} on {backend.conditions.device}"
                findings = exported.checked(
                    runner.infer_batches, batch_size, wanted.precision, runtime
                )
            measurement, frames = exported.timed(backend, runner)
            return measurement, findings | frames
        finally:
            del runner  # Its memory must go while a card's context is still current.


def _on_cpu(
    kind: GraphFormat,
    graph: bytes,
    batch_size: int,
    wanted: BackendName | None,
    form: Int8Form | None,
) -> tuple[str, Infers]:
    """The runtime that checks the file, and its function from images to logits."""
    # The file may be for another CPU, whose sums do not overflow.
    exact = bool(form and weight_levels(form) == 127 and sums_overflow())
    able = [one for one in BACKENDS.values() if one.HAS_EXACT_SUMS or not exact]
    for one in sorted(able, key=lambda one: one.name != wanted):
        if kind.suffix in one.suffixes() and "CPU" in one.DEVICES and is_installed(one.LIBRARY):
            with working_on(ThisHost()), one(BackendSettings(batch_size=batch_size), exact) as here:
                return one.name, here.load_graph(graph).infer_batches
    name, infer = kind.reference(graph)
    return name, lambda images, size: joined([*map(infer, np.split(images, len(images) // size))])
