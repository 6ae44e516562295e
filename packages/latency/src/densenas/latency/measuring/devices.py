"""Opening a table's backend on its device, and setting a timer to the table's scale."""

from densenas.core.errors import DensenasError, log
from densenas.latency.backends import open_backend
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.hosts import current_host
from densenas.latency.pace import network_timer
from densenas.latency.tables.table import Table
from densenas.latency.timer import Timer


class AwayError(DensenasError):
    """The table's device or backend is not at hand."""


def table_backend(table: Table) -> Backend:
    """The table's backend and settings, on the model of device that it was measured on."""
    wanted, host = table.conditions, current_host()
    if table.scale is None:
        raise AwayError(f"the table was imported, from {wanted}")
    machine = host.machine
    parts = machine.cards if wanted.on_gpu else [None]
    indices = [
        card.index if card else 0 for card in parts if wanted.is_of(machine.device_name(card))
    ]
    if not indices:
        fix = ". --host names a device to measure on" * host.IS_THIS_PROCESS
        raise AwayError(f"the table is for {wanted.device}, which {host.name} lacks{fix}")
    try:
        gpu = table.gpu_index if table.gpu_index in indices else indices[0]
        return open_backend(wanted.settings(gpu))
    except DensenasError as error:
        if not host.IS_THIS_PROCESS:
            raise  # The user named this device, and expects a measurement from it.
        raise AwayError(f"the table's backend does not run here. {error}") from None


def backend_for(table: Table | None, settings: BackendSettings | None) -> Backend:
    """With `settings`, or else under the table's conditions, or else with the defaults."""
    if table is None or settings is not None:
        return open_backend(settings or BackendSettings())
    return table_backend(table)


def at_hand(table: Table) -> bool:
    try:
        with table_backend(table):
            return True
    except AwayError as away:
        log.info("Predicted only: %s", away)
        return False


def timer_for(backend: Backend, table: Table | None) -> Timer:
    """Corrects for drift only under the table's own conditions: elsewhere a change is real."""
    changes = table.conditions.differences(backend.conditions) if table else []
    if changes:
        log.warning(
            "Predicted and measured latency are not comparable, as the conditions differ from the "
            "table's: %s. Build a table for these with `latency build-lut`.",
            "; ".join(changes),
        )
    if (
        table is None
        or changes
        or table.scale is None
        or table.conditions.fps != backend.settings.fps
    ):
        return network_timer(backend)
    return network_timer(backend, [each.whole for each in table.references], table.network_scale)
