"""The Numba loops behind the ops. They take contiguous float64 arrays and keep no state."""

from numba import njit

# Sums may be reordered so that they vectorize. The flags that assume finite values stay off,
# because NaN is how a failure is reported.
jit_kernel = njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"}
)
