"""Fitting a table to whole networks, and stating its error on others."""

import numpy as np

from densenas.core.paths import Array
from densenas.latency.table import Calibration, StatedError, Table, TimedNetwork

_MIN_NETWORKS = 4
_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1)


def calibrate(table: Table) -> Table:
    """The table with its calibration and stated error worked out from its timed networks."""
    fitted = [network for network in table.networks if not network.held_out]
    if len(fitted) >= _MIN_NETWORKS:
        table = table.replace(calibration=_fit(table, fitted))
    errors = np.array(
        [100 * (table.total_ms(n.architecture) / n.ms - 1) for n in table.networks if n.held_out]
    )
    if len(errors) < _MIN_NETWORKS:
        return table
    # Student's t at 97.5%, to within 8% from 4 networks up.
    coverage = 1.96 + 2.5 / len(errors)
    return table.replace(
        error=StatedError(
            networks=len(errors),
            mean_percent=float(np.abs(errors).mean()),
            bound_percent=coverage * float(np.sqrt(np.mean(errors**2))),
        )
    )


def _fit(table: Table, networks: list[TimedNetwork]) -> Calibration:
    """Least squares on relative error, with all but the scale drawn towards the raw sum."""
    rows = [
        np.sum(
            [
                Calibration.features(part, table.raw_ms(part), index == 0)
                for index, part in enumerate(network.architecture.segments)
            ],
            axis=0,
        )
        / network.ms
        for network in networks
    ]
    units = np.mean(rows, axis=0)
    design = np.array(rows) / units
    trust = np.ones(len(rows))
    for _ in range(4):
        # The ridge that best predicts each network from the others.
        weights, misses = min(
            (_solve(design, trust, ridge) for ridge in _RIDGES),
            key=lambda fit: np.abs(fit[1]).sum(),
        )
        # Huber weights: one badly timed network must not bend the fit.
        limit = 2 * np.median(np.abs(misses)) + 1e-9
        trust = limit / np.maximum(np.abs(misses), limit)
    return Calibration(**dict(zip(Calibration.model_fields, weights / units, strict=True)))


def _solve(design: Array, trust: Array, ridge: float) -> tuple[Array, Array]:
    """Weights, and each row's leave-one-out residual."""
    penalty = np.diag([1e-9] + [ridge] * (design.shape[1] - 1))
    solver = np.linalg.solve(design.T * trust @ design + penalty, design.T * trust)
    weights = solver.sum(axis=1)
    leverage = np.einsum("ij,ji->i", design, solver)
    return weights, (design @ weights - 1) / np.maximum(1 - leverage, 1e-6)
