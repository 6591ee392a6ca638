"""Derivatives, optimizers and mode search."""
