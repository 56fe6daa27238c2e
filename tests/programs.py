"""Random straight-line programs with branches, views and writes, as tapes."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from paceline.replay import compat
from paceline.replay.recorder import Recorder

SHAPE = (2, 4, 4, 4)
# Each takes two images and a kernel, and gives an image.
MOVES = [
    lambda a, b, w: a + b,
    lambda a, b, w: torch.tanh(a) * b,
    lambda a, b, w: F.conv2d(a, w, padding=1),
    lambda a, b, w: F.conv2d(a, w, padding=1).relu_(),
    lambda a, b, w: F.batch_norm(a, None, None, training=True),
    lambda a, b, w: F.group_norm(a, 2),
    lambda a, b, w: a.add_(b.sin()),
    lambda a, b, w: a[:, :2].mul_(0.5).repeat(1, 2, 1, 1),
    lambda a, b, w: a.transpose(2, 3),
    lambda a, b, w: a.flatten(1).mul_(0.9).view(SHAPE),
    lambda a, b, w: a.flatten(2).softmax(2).view(SHAPE),
    lambda a, b, w: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda a, b, w: a.mean((2, 3), keepdim=True) + b,
    lambda a, b, w: F.interpolate(F.max_pool2d(a, 2), scale_factor=2),
    lambda a, b, w: a * torch.rand_like(b),
    lambda a, b, w: write_pieces(a, b),
    lambda a, b, w: torch.ops.aten.convolution_backward(
        a, b, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
    )[0],
]
programs = st.lists(
    st.tuples(st.integers(0, len(MOVES) - 1), st.integers(0, 99), st.integers(0, 99)),
    min_size=3,
    max_size=25,
)


def write_pieces(a, b):
    flat = a.flatten().clone()
    first, second = flat.split([32, 96])
    first.add_(b.sum())
    second.neg_()
    return flat.view(SHAPE)


def inputs(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (SHAPE, SHAPE, (4, 4, 3, 3))
    return [0.3 * torch.randn(s, generator=generator).double().to(device) for s in shapes]


def recorded(program, device="cpu"):
    """Its outputs are the last two images."""
    *images, kernel = given = inputs(device)
    recorder = Recorder()
    for tensor in given:
        recorder.add_input(tensor)
    with torch.no_grad(), recorder:
        for move, first, second in program:
            images.append(MOVES[move](images[first % len(images)], images[-1 - second % 2], kernel))
    return recorder.tape([recorder.slot_of(image) for image in images[-2:]])


def run(function, *args):
    """As a backend would be called, with the same random numbers each time."""
    torch.manual_seed(0)
    with compat.as_recorded(), compat.below_autograd():
        return function(*args)
