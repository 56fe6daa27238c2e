"""Record a region's operations, guard what its Python read, and replay it.

Importing this package, `settings` or `ledger` does not import torch.
"""
