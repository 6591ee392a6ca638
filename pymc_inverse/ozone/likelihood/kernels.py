"""The Numba loops that compare modelled with measured spectra.

Each returns, for every ray, the sum of ``(data - gain * transmission)**2`` and its derivatives with
respect to the ray's line densities.
"""

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.np.unsafe.ndarray import to_fixed_tuple

from pymc_inverse.ops.compiled import jit_kernel
from pymc_inverse.ops.compiled.elementary import LOG2_E, clamp, exp2, jit_inline

# 2**-300 is effectively zero, but its products are not subnormal, which would be slow.
_MAX_EXPONENT = 300.0
# This many pixels of every cross-section stay in the first-level cache while all rays pass.
_CHUNK = 256
_GROUP = 6


@jit_inline
def _compute_transmission(depth: float) -> float:
    return exp2(clamp(-LOG2_E * depth, _MAX_EXPONENT))


@jit_kernel
def attenuate(depth: np.ndarray) -> None:
    """Replace optical depths by transmissions."""
    for i in range(len(depth)):
        depth[i] = _compute_transmission(depth[i])


@jit_kernel
def compute_misfit(
    columns: np.ndarray,
    sections: np.ndarray,
    data: np.ndarray,
    gain: np.ndarray,
    with_gradient: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the misfits, and their gradients if requested, where each pixel is one wavelength."""
    (ray_count, column_count), pixel_count = columns.shape, data.shape[1]
    if (
        sections.shape != (column_count, pixel_count)
        or len(data) != ray_count
        or gain.shape != data.shape
    ):
        raise ValueError("The line densities, cross-sections and spectra differ in shape.")
    misfit = np.zeros(ray_count)
    gradient, rows = np.zeros((ray_count, column_count)), np.empty(column_count, np.int64)
    # Padded to complete groups, so that the loops over a group are unrolled and need no branches.
    amounts, cotangents = np.empty(column_count + _GROUP), np.empty(column_count + _GROUP)
    table, work = _allocate_aligned(len(amounts) * _CHUNK), _allocate_aligned(_CHUNK)
    for start in range(0, pixel_count, _CHUNK):
        depth = work[: min(_CHUNK, pixel_count - start)]
        row_count = _tabulate_sections(table, rows, sections[:, start : start + len(depth)])
        for ray in range(ray_count):
            amounts[:], cotangents[:] = 0.0, 0.0
            for k in range(column_count):
                amounts[rows[k]] += columns[ray, k]
            for row in range(0, row_count, _GROUP):
                _add_group(depth, amounts[row:], table[row * _CHUNK :], row == 0)
            misfit[ray] += _compare_pixels(depth, data[ray, start:], gain[ray, start:])
            for row in range(0, row_count if with_gradient else 0, _GROUP):
                _project_group(depth, cotangents[row:], table[row * _CHUNK :])
            for k in range(column_count):
                gradient[ray, k] += cotangents[rows[k]]
    return misfit, gradient


@jit_kernel
def _allocate_aligned(size: int) -> np.ndarray:
    """Return zeros that start on a cache line, so that no 64-byte load straddles two."""
    padded = np.zeros(size + 8)
    start = -(np.int64(padded.ctypes.data) // 8) % 8
    return padded[start : start + size]


@jit_kernel
def _tabulate_sections(table: np.ndarray, rows: np.ndarray, sections: np.ndarray) -> int:
    """Copy the cross-sections to the table, record each one's row, and count the rows.

    Equal consecutive ones share a row: in the visible, ozone's is the same at all temperatures.
    """
    row = -1
    for k in range(len(sections)):
        differences = 0 if k else 1
        for i in range(sections.shape[1] if k else 0):
            differences += sections[k, i] != sections[k - 1, i]
        if differences:
            row += 1
            for i in range(sections.shape[1]):
                table[row * _CHUNK + i] = sections[k, i]
        rows[k] = row
    return row + 1


@jit_kernel
def _add_group(depth: np.ndarray, amounts: np.ndarray, table: np.ndarray, is_first: bool) -> None:
    coefficients = to_fixed_tuple(amounts, _GROUP)
    for i in range(len(depth)):
        total = 0.0 if is_first else depth[i]
        for k in range(_GROUP):
            total += coefficients[k] * table[k * _CHUNK + i]
        depth[i] = total


@jit_kernel
def _project_group(cotangents: np.ndarray, gradient: np.ndarray, table: np.ndarray) -> None:
    totals = to_fixed_tuple(gradient, _GROUP)
    for i in range(len(cotangents)):
        for k in range(_GROUP):
            totals = tuple_setitem(totals, k, totals[k] + cotangents[i] * table[k * _CHUNK + i])
    for k in range(_GROUP):
        gradient[k] = totals[k]


@jit_kernel
def _compare_pixels(depth: np.ndarray, data: np.ndarray, gain: np.ndarray) -> float:
    """Return the misfit, and replace each depth by the misfit's derivative along it."""
    total = 0.0
    for i in range(len(depth)):
        signal = gain[i] * _compute_transmission(depth[i])
        residual = data[i] - signal
        total += residual * residual
        depth[i] = 2.0 * residual * signal
    return total


@jit_kernel
def compute_blurred_misfit(
    columns: np.ndarray,
    sections: np.ndarray,
    data: np.ndarray,
    gain: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    with_gradient: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same where pixel i is the mean of the wavelengths ``sources[i]`` with `weights`.

    The arrays have the rays last, so that the loops over them vectorise.
    """
    ray_count, (pixel_count, tap_count) = len(columns), sources.shape
    if data.shape != (ray_count, pixel_count) or not gain.shape == data.shape:
        raise ValueError("The line densities, the response and the spectra differ in shape.")
    if weights.shape != sources.shape or sources.min() < 0 or sources.max() >= sections.shape[1]:
        raise ValueError("The response does not fit the cross-sections.")
    transmission = sections.T @ columns.T
    attenuate(transmission.reshape(-1))
    misfit, blurred, cotangents = (
        np.zeros(ray_count),
        np.empty(ray_count),
        np.zeros_like(transmission),
    )
    for pixel in range(pixel_count):
        blurred[:] = 0.0
        for tap in range(tap_count):
            _add_scaled(blurred, weights[pixel, tap], transmission[sources[pixel, tap]])
        for ray in range(ray_count):
            residual = data[ray, pixel] - gain[ray, pixel] * blurred[ray]
            misfit[ray] += residual * residual
            blurred[ray] = 2.0 * residual * gain[ray, pixel]
        for tap in range(tap_count if with_gradient else 0):
            _add_scaled(cotangents[sources[pixel, tap]], weights[pixel, tap], blurred)
    if not with_gradient:
        return misfit, np.zeros(columns.shape)
    cotangents *= transmission
    return misfit, cotangents.T @ sections.T


@jit_kernel
def _add_scaled(total: np.ndarray, weight: float, values: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]
