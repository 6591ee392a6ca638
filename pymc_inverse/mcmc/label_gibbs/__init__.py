"""The numerics of `LabelGibbs`: Gibbs sweeps and jumps on a Markov field's mixture labels."""
