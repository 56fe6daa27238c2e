"""A face-swapping autoencoder: a Keras 3 model on the torch backend, trained by a torch loop.

After the "original" model of the faceswap project, with its default settings.
"""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn
from torch.utils.data import Dataset

from common.clock import Clock
from common.data import make_loader
from common.options import make_parser, parse, set_up, sized
from common.results import Results

SIDES = ("a", "b")
WINDOW = 11

logger = logging.getLogger("faceswap")


@dataclass(frozen=True)
class Size:
    width: int  # of the first conv; the others are multiples
    side: int
    batch: int


SIZES = {"full": Size(width=128, side=64, batch=16), "tiny": Size(width=4, side=16, batch=4)}


@dataclass
class Masks:
    face: list[torch.Tensor]  # each list has one tensor for each output size
    eyes: list[torch.Tensor]
    mouth: list[torch.Tensor]

    def of_side(self, side):
        return Masks(**{name: [m[:, side] for m in masks] for name, masks in vars(self).items()})


@dataclass
class SideLoss:
    unweighted: dict[str, torch.Tensor]  # per sample, for each term
    weighted: dict[str, torch.Tensor]

    def total(self):
        return sum(term.mean() for term in self.weighted.values())

    def to_cpu(self):
        groups = (self.unweighted, self.weighted)
        return SideLoss(*({name: t.detach().cpu() for name, t in g.items()} for g in groups))


class Faces(Dataset):
    """Pairs of smooth random pictures, each randomly warped to make the model's input."""

    def __init__(self, length, side, seed, pool=256):
        generator = torch.Generator().manual_seed(seed)
        coarse = torch.rand(pool * len(SIDES), 3, side // 4, side // 4, generator=generator)
        self.faces = F.interpolate(coarse, side, mode="bilinear").unflatten(0, (pool, len(SIDES)))
        self.length = length
        self.grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, side, side), align_corners=False)
        x, y = self.grid[0].unbind(-1)
        regions = (
            x**2 + y**2 < 0.9,
            (x.abs() - 0.35) ** 2 + (y + 0.3) ** 2 < 0.04,
            x**2 / 4 + (y - 0.5) ** 2 < 0.03,
        )
        self.masks = [region.to(self.faces.dtype) for region in regions]

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        batch = len(indices)
        faces = self.faces[torch.tensor(indices) % len(self.faces)]
        inputs = [self.warp(side).permute(0, 2, 3, 1).contiguous() for side in faces.unbind(1)]
        targets = faces.permute(0, 1, 3, 4, 2).contiguous()
        masks = [mask.repeat(batch, len(SIDES), 1, 1, 1) for mask in self.masks]
        return inputs, targets, masks

    def warp(self, faces):
        offsets = 0.04 * torch.randn(len(faces), 2, 5, 5, dtype=faces.dtype)
        offsets = F.interpolate(offsets, faces.size(-1), mode="bilinear").permute(0, 2, 3, 1)
        return F.grid_sample(faces, self.grid + offsets, padding_mode="border", align_corners=False)


@keras.saving.register_keras_serializable("faceswap")
class PixelShuffle(layers.Layer):
    def call(self, x):
        _, height, width, channels = x.shape
        x = keras.ops.reshape(x, (-1, height, width, 2, 2, channels // 4))
        x = keras.ops.transpose(x, (0, 1, 3, 2, 4, 5))
        return keras.ops.reshape(x, (-1, 2 * height, 2 * width, channels // 4))

    def compute_output_shape(self, shape):
        batch, height, width, channels = shape
        return batch, 2 * height, 2 * width, channels // 4


def conv(x, filters, kernel, strides=1):
    return layers.Conv2D(filters, kernel, strides, "same", kernel_initializer="he_uniform")(x)


def upscale(x, filters):
    return PixelShuffle()(layers.LeakyReLU(0.1)(conv(x, 4 * filters, 3)))


def build_encoder(size):
    x = image = keras.Input((size.side, size.side, 3))
    for multiple in (1, 2, 4, 8):
        x = layers.LeakyReLU(0.1)(conv(x, multiple * size.width, 5, strides=2))
    bottom, channels = size.side // 16, 8 * size.width
    x = layers.Dense(channels)(layers.Flatten()(x))
    x = layers.Dense(bottom * bottom * channels)(x)
    x = layers.Reshape((bottom, bottom, channels))(x)
    return keras.Model(image, upscale(x, 4 * size.width), name="encoder")


def build_decoder(size, name):
    x = code = keras.Input((size.side // 8, size.side // 8, 4 * size.width))
    for filters in (2 * size.width, size.width, size.width // 2):
        x = upscale(x, filters)
    return keras.Model(code, layers.Activation("sigmoid")(conv(x, 3, 5)), name=name)


def build_model(size):
    encoder = build_encoder(size)
    inputs = [keras.Input((size.side, size.side, 3), name=f"face_{side}") for side in SIDES]
    outputs = [
        build_decoder(size, f"decoder_{side}")(encoder(face))
        for side, face in zip(SIDES, inputs, strict=True)
    ]
    return keras.Model(inputs, outputs, name="original")


def reflect(x, margin):
    if not torch.are_deterministic_algorithms_enabled():
        return F.pad(x, [margin] * 4, mode="reflect")
    # Reflection padding has no deterministic backward on CUDA. These copies give the same values.
    for dim in (2, 3):
        before, after = x.narrow(dim, 1, margin), x.narrow(dim, -margin - 1, margin)
        x = torch.cat([before.flip(dim), x, after.flip(dim)], dim)
    return x


class FaceLoss(nn.Module):
    """Structural dissimilarity and squared error, masked to the face and its features."""

    def __init__(self):
        super().__init__()
        self.term_weights = {"ssim": 1.0, "mse": 1.0}
        squares = (torch.arange(WINDOW) - WINDOW // 2) ** 2
        bell = torch.softmax(-squares / (2 * 1.5**2), dim=0)
        self.register_buffer("window", torch.outer(bell, bell).repeat(3, 1, 1, 1))

    def forward(self, target, prediction, *, masks):
        target, prediction = target.permute(0, 3, 1, 2), prediction.permute(0, 3, 1, 2)
        maps = {"ssim": 1 - self.ssim(target, prediction), "mse": (prediction - target) ** 2}
        unweighted = {}
        for name, errors in maps.items():
            errors *= masks.face[0]
            errors *= 1 + 3 * masks.eyes[0]
            errors *= 1 + 2 * masks.mouth[0]
            unweighted[name] = errors.mean(dim=(1, 2, 3))
        weighted = {name: term * self.term_weights[name] for name, term in unweighted.items()}
        return SideLoss(unweighted, weighted)

    def ssim(self, x, y):
        c1, c2 = 0.01**2, 0.03**2
        x, y = reflect(x, WINDOW // 2), reflect(y, WINDOW // 2)
        mean_x, mean_y, mean_product, mean_squares = (
            F.conv2d(values, self.window, groups=3) for values in (x, y, x * y, x**2 + y**2)
        )
        cross, squares = 2 * mean_x * mean_y, mean_x**2 + mean_y**2
        luminance = (cross + c1) / (squares + c1)
        return luminance * (2 * mean_product - cross + c2) / (mean_squares - squares + c2)


def predict(model, inputs):
    return model(inputs, training=True)


def side_losses(model, inputs, targets, masks):
    return [
        model.face_loss(targets[0][:, side], prediction, masks=masks.of_side(side))
        for side, prediction in enumerate(predict(model, inputs))
    ]


class ModelWithLoss(nn.Module):
    """What nn.DataParallel wraps. It can split and gather lists and dicts, but no dataclasses."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, targets, masks):
        return [vars(loss) for loss in side_losses(self.model, inputs, targets, Masks(**masks))]


def use_float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    # On this backend Keras narrows the result of matmul and add to float32, and has no setting
    # to stop that.
    from keras.src.backend.common import dtypes

    dtypes.BIT64_TO_BIT32_DTYPE["float64"] = "float64"


def make_optimizer(model):
    tensors = [variable.value for variable in model.trainable_variables]
    kernels, biases = [t for t in tensors if t.ndim > 1], [t for t in tensors if t.ndim == 1]
    return torch.optim.Adam([{"params": kernels}, {"params": biases}], lr=5e-5, eps=1e-7)


def train_step(batch, model, parallel, optimizer, device):
    inputs, targets, masks = batch
    inputs, targets = [face.to(device) for face in inputs], [targets.to(device)]
    masks = Masks(*([mask.to(device)] for mask in masks))
    if parallel is None:
        losses = side_losses(model, inputs, targets, masks)
    else:
        losses = [SideLoss(**loss) for loss in parallel(inputs, targets, vars(masks))]
    totals = [loss.total() for loss in losses]
    sum(totals).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    return [total.detach().cpu() for total in totals], [loss.to_cpu() for loss in losses]


def main():
    options = parse(make_parser(__doc__))
    size = sized(SIZES, options)
    device = set_up(options)
    keras.utils.set_random_seed(options.seed)
    if options.float64:
        use_float64()
    clock, results = Clock(options, device), Results(options)

    faces = Faces(clock.total * size.batch + size.batch // 2, size.side, options.seed)
    loader = make_loader(faces, size.batch, options, shuffle=True, drop_last=True)
    model = build_model(size)
    model.add_module("face_loss", FaceLoss().to(device))
    optimizer = make_optimizer(model)
    parallel = None
    if len(options.device_ids) > 1:
        parallel = nn.DataParallel(ModelWithLoss(model), options.device_ids)

    with tempfile.TemporaryDirectory() as folder:
        for step, batch in enumerate(clock.over(loader), 1):
            totals, terms = train_step(batch, model, parallel, optimizer, device)
            if any(torch.isnan(total) for total in totals):
                raise SystemExit(f"the loss at step {step} is NaN")
            logger.debug("step %d: %s", step, terms)
            print(f"step {step}: loss A {totals[0]:.5f}, loss B {totals[1]:.5f}")
            for side, total in zip(SIDES, totals, strict=True):
                results.add(side, total)
            if step % options.epoch_steps == 0:  # every 250 steps in the original
                model.save(Path(folder, "original.keras"))

    clock.report()
    weights = {variable.path: variable.value for variable in model.variables}
    results.save(model=weights, face_loss=model.face_loss.state_dict())


if __name__ == "__main__":
    main()
