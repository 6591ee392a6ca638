"""Analysis and manipulation of PyTensor graphs."""
