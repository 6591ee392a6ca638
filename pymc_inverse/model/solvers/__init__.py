"""Noise models, emulators and coarse versions of a model's black-box solvers."""
