"""The instrument's spectral response."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from pymc_inverse.ozone.physics.geometry import read_vector
from pymc_inverse.runtime.validation import check_allocation

_TRUNCATION = 5.0  # in sds


class Response(NamedTuple):
    """Pixel i sees the mean of the transmissions at ``wavelength[sources[i]]``, with `weights`."""

    wavelength: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @property
    def matrix(self) -> sparse.csr_array:
        """The response as a matrix of pixels by wavelengths."""
        pixel_count, tap_count = self.sources.shape
        starts = np.arange(pixel_count + 1) * tap_count
        entries = (self.weights.ravel(), self.sources.ravel(), starts)
        return sparse.csr_array(entries, shape=(pixel_count, len(self.wavelength)))


def gaussian_response(pixels: np.ndarray, grid: np.ndarray, width: float) -> Response:
    """Return a Gaussian response with this full width at half maximum.

    The transmission is taken as linear between the wavelengths of `grid`, so the weights are right
    even for a response that is narrower than its spacing.

    Parameters
    ----------
    pixels : array
        The pixels' central wavelengths, in nm.
    grid : array
        Increasing wavelengths that resolve the cross-sections.
    width : float
        In nm.

    Examples
    --------
    >>> import numpy as np
    >>> from pymc_inverse import ozone
    >>> response = ozone.gaussian_response(np.array([300.0]), np.arange(290.0, 310.0), 2.0)
    >>> (response.matrix @ response.wavelength).round(3)
    array([300.])
    """
    pixels, grid = read_vector(pixels, "`pixels`"), read_vector(grid, "`grid`")
    if len(grid) < 2 or (np.diff(grid) <= 0).any():
        raise ValueError("`grid` must be two or more wavelengths that increase strictly.")
    if not 0 < width < np.inf:
        raise ValueError(f"`width` must be a positive number of nm, not {width!r}.")
    if pixels.min() < 2 * grid[0] - grid[1] or pixels.max() > 2 * grid[-1] - grid[-2]:
        raise ValueError(
            f"`pixels` run from {pixels.min():g} to {pixels.max():g} nm, beyond the {grid[0]:g} "
            f"to {grid[-1]:g} nm of `grid`."
        )
    sd = width / np.sqrt(8 * np.log(2))
    first = np.searchsorted(grid, pixels - _TRUNCATION * sd, side="right") - 1
    last = np.searchsorted(grid, pixels + _TRUNCATION * sd)
    tap_count = min(int((last - first).max()) + 1, len(grid))
    check_allocation("The response", 8 * len(pixels) * tap_count)
    sources = np.clip(first, 0, len(grid) - tap_count)[:, None] + np.arange(tap_count)
    offsets = (grid[sources] - pixels[:, None]) / sd
    # The mean over each interval of the response's distribution function; its steps are the
    # weights. Beyond the grid's ends the transmission keeps its last value.
    integral = offsets * stats.norm.cdf(offsets) + stats.norm.pdf(offsets)
    weights = np.diff(np.diff(integral) / np.diff(offsets), prepend=0.0, append=1.0)
    used, sources = np.unique(sources, return_inverse=True)
    return Response(grid[used], sources.astype(np.int64), weights)
