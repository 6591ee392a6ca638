"""Transitions built on `hilbert_hmc`: NUTS for curved posteriors, and HMC between mode jumps."""
