"""The entry points that select a method, fit a model and sample it."""
