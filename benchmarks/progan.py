"""A progressively growing GAN with a gradient penalty, built for 128x128 images.

After pro_gan_pytorch, an implementation of "Progressive Growing of GANs" by Karras et al.
"""

import copy
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from common.clock import Clock
from common.data import Images, make_loader
from common.options import make_parser, parse, set_up, sized
from common.results import Results

UPDATES_A_BATCH = 4
LEAD_IN_STEPS = 2  # uncounted steps at each resolution below the timed one


@dataclass(frozen=True)
class Size:
    latent: int
    widths: tuple[int, ...]  # by depth; depth 0 is 4x4, and each further one doubles the side
    batches: tuple[int, ...]


SIZES = {
    "full": Size(512, widths=(512, 512, 512, 512, 512, 256), batches=(32, 32, 32, 32, 16, 16)),
    "tiny": Size(8, widths=(8, 8, 4), batches=(8, 8, 4)),
}


class EqualizedConv(nn.Conv2d):
    def __init__(self, inputs, outputs, kernel, padding=0):
        super().__init__(inputs, outputs, kernel, padding=padding)
        nn.init.normal_(self.weight)
        nn.init.zeros_(self.bias)
        self.scale = math.sqrt(2 / (inputs * kernel**2))

    def forward(self, x):
        return F.conv2d(x, self.weight * self.scale, self.bias, padding=self.padding)


class EqualizedTransposedConv(nn.ConvTranspose2d):
    def __init__(self, inputs, outputs, kernel):
        super().__init__(inputs, outputs, kernel)
        nn.init.normal_(self.weight)
        nn.init.zeros_(self.bias)
        self.scale = math.sqrt(2 / inputs)

    def forward(self, x):
        return F.conv_transpose2d(x, self.weight * self.scale, self.bias)


class PixelNorm(nn.Module):
    def forward(self, x):
        return x / x.pow(2.0).mean(dim=1, keepdim=True).add(1e-8).sqrt()


class MinibatchDeviation(nn.Module):
    """Adds a channel that holds the standard deviation within each group of four samples."""

    def forward(self, x):
        batch, channels, height, width = x.shape
        group = min(batch, 4)
        y = x.reshape(group, -1, channels, height, width)
        y = y - y.mean(dim=0, keepdim=True)
        y = torch.sqrt(y.square().mean(dim=0) + 1e-8)
        y = y.mean(dim=(1, 2, 3), keepdim=True)
        return torch.cat([x, y.repeat(group, 1, height, width)], dim=1)


def act():
    return nn.LeakyReLU(0.2)


def conv_act(inputs, outputs):
    return EqualizedConv(inputs, outputs, 3, padding=1), act()


class Generator(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        first = size.widths[0]
        self.blocks = nn.ModuleList()
        self.blocks.append(
            nn.Sequential(
                PixelNorm(),
                EqualizedTransposedConv(size.latent, first, 4),
                act(),
                *conv_act(first, first),
                PixelNorm(),
            )
        )
        for coarse, fine in zip(size.widths, size.widths[1:], strict=False):
            self.blocks.append(
                nn.Sequential(
                    nn.Upsample(scale_factor=2),
                    *conv_act(coarse, fine),
                    PixelNorm(),
                    *conv_act(fine, fine),
                    PixelNorm(),
                )
            )
        self.to_rgb = nn.ModuleList(EqualizedConv(width, 3, 1) for width in size.widths)

    def forward(self, latents, depth, alpha):
        x = latents.unsqueeze(-1).unsqueeze(-1)
        if depth == 0:
            return self.to_rgb[0](self.blocks[0](x))
        for block in self.blocks[:depth]:
            x = block(x)
        previous = F.interpolate(self.to_rgb[depth - 1](x), scale_factor=2)
        newest = self.to_rgb[depth](self.blocks[depth](x))
        return alpha * newest + (1 - alpha) * previous

    def checkpoint(self):
        return {"widths": self.size.widths, "latent": self.size.latent, "state": self.state_dict()}


class Discriminator(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        last = size.widths[0]
        self.blocks = nn.ModuleList()
        self.blocks.append(
            nn.Sequential(
                MinibatchDeviation(),
                *conv_act(last + 1, last),
                EqualizedConv(last, last, 4),
                act(),
                EqualizedConv(last, 1, 1),
            )
        )
        for coarse, fine in zip(size.widths, size.widths[1:], strict=False):
            self.blocks.append(
                nn.Sequential(*conv_act(fine, fine), *conv_act(fine, coarse), nn.AvgPool2d(2))
            )
        self.from_rgb = nn.ModuleList(
            nn.Sequential(EqualizedConv(3, width, 1), act()) for width in size.widths
        )

    def forward(self, images, depth, alpha):
        x = self.blocks[depth](self.from_rgb[depth](images))
        if depth > 0:
            previous = self.from_rgb[depth - 1](F.avg_pool2d(images, 2))
            x = alpha * x + (1 - alpha) * previous
            for block in reversed(self.blocks[:depth]):
                x = block(x)
        return x.view(-1)

    def checkpoint(self):
        return {"widths": self.size.widths, "state": self.state_dict()}


def shrink(images, depth, alpha):
    """Full-size real images as the generator would show them at this depth and fade."""
    factor = images.size(-1) // (4 * 2**depth)
    newest = F.avg_pool2d(images, factor)
    previous = newest
    if depth > 0:
        previous = F.interpolate(F.avg_pool2d(images, 2 * factor), scale_factor=2)
    return alpha * newest + (1 - alpha) * previous


def gradients_are_finite(model):
    for parameter in model.parameters():
        if parameter.grad is None:
            continue
        nans = torch.isnan(parameter.grad).sum().item()
        infinities = torch.isinf(parameter.grad).sum().item()
        if nans or infinities:
            return False
    return True


def descend(loss, model, optimizer):
    optimizer.zero_grad()
    loss.backward()
    if gradients_are_finite(model):
        optimizer.step()
    return loss.item()


class Trainer:
    def __init__(self, size, device, device_ids):
        self.size = size
        self.device = device
        self.generator = nn.DataParallel(Generator(size).to(device), device_ids)
        self.discriminator = nn.DataParallel(Discriminator(size).to(device), device_ids)
        self.average = copy.deepcopy(self.generator)
        self.generator_optimizer, self.discriminator_optimizer = (
            torch.optim.Adam(model.parameters(), lr=0.003, betas=(0.0, 0.99), eps=1e-8)
            for model in (self.generator, self.discriminator)
        )
        self.sample_latents = torch.randn(size.batches[-1], size.latent).to(device)

    def step(self, images, depth, alpha):
        images = images.to(self.device)
        latents = torch.randn(len(images), self.size.latent).to(self.device)
        for _ in range(UPDATES_A_BATCH):
            discriminator_loss = self.update_discriminator(latents, images, depth, alpha)
            self.update_average()
            generator_loss = self.update_generator(latents, images, depth, alpha)
        return discriminator_loss, generator_loss

    def update_discriminator(self, latents, images, depth, alpha):
        reals = shrink(images, depth, alpha)
        fakes = self.generator(latents, depth, alpha).detach()
        real_scores = self.discriminator(reals, depth, alpha)
        fake_scores = self.discriminator(fakes, depth, alpha)
        loss = fake_scores.mean() - real_scores.mean() + 0.001 * (real_scores**2).mean()
        loss += 10 * self.gradient_penalty(reals, fakes, depth, alpha)
        return descend(loss, self.discriminator, self.discriminator_optimizer)

    def gradient_penalty(self, reals, fakes, depth, alpha):
        share = torch.rand(len(reals), 1, 1, 1).to(self.device)
        mixed = share * reals + (1 - share) * fakes
        mixed.requires_grad_(True)
        scores = self.discriminator(mixed, depth, alpha)
        (slope,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
        return ((slope.flatten(1).norm(p=2, dim=1) - 1) ** 2).mean()

    def update_generator(self, latents, images, depth, alpha):
        shrink(images, depth, alpha)  # the original prepares reals for losses that use them
        fakes = self.generator(latents, depth, alpha)
        loss = -self.discriminator(fakes, depth, alpha).mean()
        return descend(loss, self.generator, self.generator_optimizer)

    def update_average(self, decay=0.999):
        with torch.no_grad():
            current = dict(self.generator.named_parameters())
            for name, averaged in self.average.named_parameters():
                averaged.copy_(decay * averaged + (1 - decay) * current[name])

    def sample(self, depth, alpha):
        with torch.no_grad():
            return self.average(self.sample_latents, depth, alpha).cpu()

    def checkpoint(self):
        return {
            "generator": self.generator.module.checkpoint(),
            "discriminator": self.discriminator.module.checkpoint(),
            "average": self.average.module.checkpoint(),
            "generator_optimizer": self.generator_optimizer.state_dict(),
            "discriminator_optimizer": self.discriminator_optimizer.state_dict(),
        }


@dataclass(frozen=True)
class Phase:
    """The training at one resolution."""

    depth: int
    steps: int
    fade_steps: int
    counted: bool = True


def whole_schedule(size, clock, steps):
    """Every resolution in turn, fading in over the first half of its `steps`."""
    lengths = [steps] * (len(size.widths) - 1) + [clock.total]  # the clock ends the last
    return [Phase(depth, length, max(steps // 2, 1)) for depth, length in enumerate(lengths)]


def schedule_around(depth, size, clock):
    """The window lies in the fade-in at `depth`, and what comes before and after is cut short.

    The steps after the window finish this resolution at alpha 1 and then train the next.
    """
    after = clock.total - clock.window_end
    deeper = after // 2 if depth + 1 < len(size.widths) else 0
    phases = [Phase(lower, LEAD_IN_STEPS, 1, counted=False) for lower in range(depth)]
    phases.append(Phase(depth, clock.total - deeper, clock.window_end + 1))
    if deeper:
        phases.append(Phase(depth + 1, deeper, (deeper + 1) // 2))
    return phases


def main():
    parser = make_parser(__doc__)
    parser.add_argument(
        "--resolution",
        type=int,
        help="time the fade-in at this side; without it, each resolution in turn gets an epoch",
    )
    parser.add_argument("--full-batches", action="store_true", help="the real ones at any size")
    options = parse(parser)
    size = sized(SIZES, options)
    if options.full_batches:
        size = replace(size, batches=SIZES["full"].batches[: len(size.widths)])
    sides = [4 * 2**depth for depth in range(len(size.widths))]
    if options.resolution not in (None, *sides):
        parser.error(f"--resolution must be one of {sides}")
    device = set_up(options)
    clock, results = Clock(options, device), Results(options)
    trainer = Trainer(size, device, options.device_ids)
    if options.resolution is None:
        phases = whole_schedule(size, clock, options.epoch_steps)
    else:
        phases = schedule_around(sides.index(options.resolution), size, clock)

    with tempfile.TemporaryDirectory() as folder:
        for phase in phases:
            if clock.done:
                break
            batch = size.batches[phase.depth]
            images = Images(
                phase.steps * batch + batch // 2, sides[-1], seed=options.seed, pool=256
            )
            loader = make_loader(images, batch, options, shuffle=True, drop_last=True)
            for tick, (reals, _) in enumerate(clock.over(loader) if phase.counted else loader, 1):
                alpha = tick / phase.fade_steps if tick <= phase.fade_steps else 1
                discriminator_loss, generator_loss = trainer.step(reals, phase.depth, alpha)
                results.add("discriminator", discriminator_loss)
                results.add("generator", generator_loss)
                if tick in (1, phase.fade_steps + 1):
                    side = sides[phase.depth]
                    print(f"{side}x{side}: D {discriminator_loss:.4f}, G {generator_loss:.4f}")
                    results.add("sample", trainer.sample(phase.depth, alpha).mean())
            if phase.counted and not clock.done:
                torch.save(trainer.checkpoint(), Path(folder, "checkpoint.pt"))

    clock.report()
    results.save(
        generator=trainer.generator.state_dict(),
        discriminator=trainer.discriminator.state_dict(),
        average=trainer.average.state_dict(),
    )


if __name__ == "__main__":
    main()
