"""The linear and least-squares structure of a model's log density."""
