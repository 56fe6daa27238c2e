"""Ways to run a tape: a plain loop over its operations, or CUDA graphs."""
