"""Give a replayed call's results the gradients that the real call's would have had."""
