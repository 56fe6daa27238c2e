"""Make an unchanged PyTorch or Keras training script faster, with the same results.

Importing this package changes nothing, and does not import torch.
"""

# Python binds a subpackage to its parent on first import. Doing that now, before the function of
# the same name is bound, keeps a later import from replacing the function.
__import__("paceline.replay")

from paceline import api  # noqa: E402
from paceline.api import disable, enable, replay, skip, watch  # noqa: E402

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline.parallel.wrapper import DataParallel
    from paceline.plan.prediction import predict

__all__ = ["DataParallel", "disable", "enable", "predict", "replay", "skip", "watch"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name == "DataParallel":  # a subclass of torch's, so asking for it imports torch
        return api.data_parallel_class()
    if name == "predict":
        return api.predict_function()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
