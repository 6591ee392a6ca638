"""Reads a PyMC model into compiled functions of a flat vector."""
