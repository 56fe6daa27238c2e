"""`--tune`: other kernels for the same mathematics, where they are faster and as accurate."""
