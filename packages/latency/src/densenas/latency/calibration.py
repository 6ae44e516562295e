"""Fitting a table to whole networks, and stating its error on others."""

import numpy as np

from densenas.core.layers import Segment
from densenas.core.layout import Array
from densenas.latency.table import MIN_SHARE, Calibration, StatedError, Table, TimedNetwork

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

    def features(part: Segment) -> Array:
        first = table.space.begins_with(part)
        return np.array(Calibration.features(part, table.raw_ms(part), first))

    rows = np.array([sum(map(features, n.architecture.segments)) / n.ms for n in networks])
    units = rows.mean(axis=0)
    design, trust = rows / units, np.ones(len(rows))
    # Times the weights, these give each entry's calibrated time over its raw one.
    shares = np.array([features(p) / max(table.raw_ms(p), 1e-9) for p in table.space.segments()])
    for _ in range(4):
        # The ridge that best predicts each network from the others.
        weights, misses = min(
            (_solve(design, trust, ridge, shares / units) for ridge in _RIDGES),
            key=lambda fit: np.abs(fit[1]).sum(),
        )
        # Huber weights: one badly timed network must not bend the fit.
        limit = 2 * np.median(np.abs(misses)) + 1e-9
        trust = limit / np.maximum(np.abs(misses), limit)
    return Calibration(**dict(zip(Calibration.model_fields, weights / units, strict=True)))


def _solve(design: Array, trust: Array, ridge: float, shares: Array) -> tuple[Array, Array]:
    """Weights that keep every entry above its floor, and each row's leave-one-out residual."""
    normal = design.T * trust @ design + np.diag([1e-9] + [ridge] * (design.shape[1] - 1))
    pull = design.T @ trust
    weights: Array = np.linalg.solve(normal, pull).astype(float)
    for _ in range(design.shape[1]):
        lowest = shares[np.argmin(shares @ weights)]
        if lowest @ weights >= MIN_SHARE:
            break
        # Pinned just above the floor, by a row that outweighs the networks.
        normal = normal + 100 * np.outer(lowest, lowest)
        pull = pull + 100 * 1.1 * MIN_SHARE * lowest
        weights[:] = np.linalg.solve(normal, pull)
    leverage = trust * np.einsum("ij,ji->i", design, np.linalg.solve(normal, design.T))
    return weights, (design @ weights - 1) / np.maximum(1 - leverage, 1e-6)
