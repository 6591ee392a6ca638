"""Compiled functions, worker processes, files and argument checks."""
