"""Make an unchanged PyTorch or Keras training script faster, with the same results.

Importing this package changes nothing, and does not import torch.
"""

# Python binds a subpackage to its parent on first import. Doing that now, before the function of
# the same name is bound, keeps a later import from replacing the function.
__import__("paceline.replay")

from paceline.api import disable, enable, replay, skip  # noqa: E402

__all__ = ["disable", "enable", "replay", "skip"]
__version__ = "0.1.0"
