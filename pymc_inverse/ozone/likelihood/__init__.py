"""The likelihood of the spectra: its Numba kernels, their op, and the distribution."""
