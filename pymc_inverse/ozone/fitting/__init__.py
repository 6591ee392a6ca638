"""The deterministic fits that precede sampling: outliers, correlated errors and the mode."""
