"""New values of a model's `pm.Data`, and the compiled model that takes them."""
