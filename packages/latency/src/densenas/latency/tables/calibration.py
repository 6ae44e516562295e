"""Fitting a table to whole networks and stating its error, and the rough model to beat."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls
from scipy.special import stdtrit

from densenas.core.ops.layers import Segment
from densenas.core.spaces.encoding import Array
from densenas.latency.tables.table import (
    MIN_SHARE,
    CacheTerm,
    Calibration,
    StatedError,
    Table,
    TimedNetwork,
)


def _sizes(graph: Segment) -> list[int]:
    return [1, len(graph.layers), graph.macs, graph.activations, graph.params]


def fit_to_sizes(
    graphs: Sequence[Segment], times_ms: Sequence[float]
) -> Callable[[Segment], float]:
    """Least squares on relative error. A negative weight would make a large graph free."""
    design = np.array([*map(_sizes, graphs)]) / np.maximum(times_ms, 1e-9)[:, None]
    units = design.mean(axis=0)
    weights = nnls(design / units, np.ones(len(graphs)))[0] / units
    return lambda graph: float(weights @ _sizes(graph))


_MIN_NETWORKS = 4
_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1)
_NETWORKS_FOR_A_KNEE = 20
_KNEE_QUANTILES = np.linspace(0.1, 0.9, 33)
# The cache term is kept if it takes this much off the error on held-out networks.
_LEAST_GAIN_SHARE, _LEAST_GAIN_PERCENT = 0.1, 0.1


def calibrate(table: Table) -> Table:
    """The table with its calibration and stated error worked out from its timed networks."""
    fitted = [network for network in table.networks if not network.held_out]
    if len(fitted) >= _MIN_NETWORKS:
        table = _best_fit(table, fitted)
    if len(errors := _held_out_errors(table)) < _MIN_NETWORKS:
        return table
    coverage = float(stdtrit(len(errors), 0.975))  # Of Student's t.
    error = StatedError(
        networks=len(errors),
        mean_percent=float(np.abs(errors).mean()),
        bound_percent=coverage * float(np.sqrt(np.mean(errors**2))),
    )
    return table.replace(error=error)


def _held_out_errors(table: Table) -> Array:
    held_out = (n for n in table.networks if n.held_out)
    return np.array([100 * (table.network_ms(n.architecture) / n.ms - 1) for n in held_out])


def _best_fit(table: Table, networks: list[TimedNetwork]) -> Table:
    terms = None if table.pace else Calibration.WARM_TERMS

    def features(part: Segment) -> Array:
        first = table.space.begins_with(part)
        return np.array(Calibration.features(part, table.raw_ms(part), first)[:terms])

    def calibration(weights: Array) -> Calibration:
        return Calibration(**dict(zip(Calibration.model_fields, weights, strict=False)))

    rows = np.array([sum(map(features, n.architecture.segments)) / n.ms for n in networks])
    # Times the weights, these give each entry's calibrated time over its raw one.
    shares = np.array([features(p) / max(table.raw_ms(p), 1e-9) for p in table.space.segments()])
    plain = table.replace(calibration=calibration(_fit(rows, shares)[0]), cache_term=None)
    if len(networks) < _NETWORKS_FOR_A_KNEE or len(networks) == len(table.networks):
        return plain
    params, times_ms = np.array([(n.architecture.params, n.ms) for n in networks]).T
    padded = np.c_[shares, 0 * shares[:, 0]]
    fits = [
        (knee, *_fit(np.c_[rows, (params - knee).clip(0) / times_ms], padded))
        for knee in np.quantile(params, _KNEE_QUANTILES)
        if knee < params.max()
    ]
    if not (rising := [fit for fit in fits if fit[1][-1] > 0]):
        return plain
    knee, weights, _ = min(rising, key=lambda fit: fit[2])
    term = CacheTerm(knee_params=knee, per_param_ms=weights[-1])
    bent = table.replace(calibration=calibration(weights[:-1]), cache_term=term)
    before, after = (np.abs(_held_out_errors(each)).mean() for each in (plain, bent))
    return bent if before - after > max(_LEAST_GAIN_SHARE * before, _LEAST_GAIN_PERCENT) else plain


def _fit(rows: Array, shares: Array) -> tuple[Array, float]:
    """Least squares on relative error, with all but the scale drawn towards the raw sum.

    Gives the weights, and the total error in predicting each network from the others.
    """
    units = rows.mean(axis=0)
    design, trust = rows / units, np.ones(len(rows))
    for _ in range(4):
        weights, misses = min(
            (_solve(design, trust, ridge, shares / units) for ridge in _RIDGES),
            key=lambda fit: np.abs(fit[1]).sum(),
        )
        # Huber weights: one badly timed network must not bend the fit.
        limit = 2 * np.median(np.abs(misses)) + 1e-9
        trust = limit / np.maximum(np.abs(misses), limit)
    return weights / units, float(np.abs(misses).sum())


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
