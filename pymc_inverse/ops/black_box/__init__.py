"""`ForwardModel`: solvers that PyTensor cannot inspect."""
