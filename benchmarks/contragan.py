"""ContraGAN on CIFAR-shaped data: a BigGAN with a contrastive loss, in mixed precision.

After the CIFAR ContraGAN configuration of PyTorch-StudioGAN, by Kang, Shin and Park.
"""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.data import DistributedSampler

from common import ranks
from common.clock import Clock
from common.data import CLASSES, Images, make_loader
from common.options import make_parser, parse, set_up, sized
from common.results import Results

DISCRIMINATOR_UPDATES = 5
LATENT_PIECES = 4


@dataclass(frozen=True)
class Size:
    latent: int
    class_width: int
    generator_width: int
    discriminator_width: int
    embedding: int
    side: int
    batch: int


SIZES = {
    "full": Size(80, 128, 384, 192, embedding=512, side=32, batch=64),
    "tiny": Size(8, 4, 8, 8, embedding=8, side=8, batch=8),
}


def normalised(layer):
    nn.init.orthogonal_(layer.weight)
    if getattr(layer, "bias", None) is not None:
        nn.init.zeros_(layer.bias)
    return nn.utils.spectral_norm(layer, eps=1e-6)


def conv(inputs, outputs, kernel, bias=True):
    return normalised(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias))


def linear(inputs, outputs, bias=True):
    return normalised(nn.Linear(inputs, outputs, bias))


def autocast(enabled):
    return torch.autocast("cuda", torch.float16, enabled=enabled)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query = conv(width, width // 8, 1, bias=False)
        self.key = conv(width, width // 8, 1, bias=False)
        self.value = conv(width, width // 2, 1, bias=False)
        self.restore = conv(width // 2, width, 1, bias=False)
        self.pool = nn.MaxPool2d(2)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        batch, _, height, width = x.shape
        queries = self.query(x).flatten(2)
        keys = self.pool(self.key(x)).flatten(2)
        values = self.pool(self.value(x)).flatten(2)
        weights = torch.bmm(queries.transpose(1, 2), keys).softmax(dim=-1)
        attended = torch.bmm(values, weights.transpose(1, 2)).view(batch, -1, height, width)
        return x + self.gain * self.restore(attended)


class ConditionalBatchNorm(nn.Module):
    def __init__(self, conditions, width):
        super().__init__()
        self.norm = nn.BatchNorm2d(width, eps=1e-4, affine=False)
        self.scale = linear(conditions, width, bias=False)
        self.shift = linear(conditions, width, bias=False)

    def forward(self, x, condition):
        scale = (1 + self.scale(condition)).view(x.size(0), -1, 1, 1)
        shift = self.shift(condition).view(x.size(0), -1, 1, 1)
        return self.norm(x) * scale + shift


class GeneratorBlock(nn.Module):
    def __init__(self, conditions, width):
        super().__init__()
        self.norm1 = ConditionalBatchNorm(conditions, width)
        self.norm2 = ConditionalBatchNorm(conditions, width)
        self.conv1 = conv(width, width, 3)
        self.conv2 = conv(width, width, 3)
        self.shortcut = conv(width, width, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x, condition):
        out = self.relu(self.norm1(x, condition))
        out = self.conv1(F.interpolate(out, scale_factor=2))
        out = self.conv2(self.relu(self.norm2(out, condition)))
        return out + self.shortcut(F.interpolate(x, scale_factor=2))


class Generator(nn.Module):
    def __init__(self, size, mixed_precision=False):
        super().__init__()
        self.mixed_precision = mixed_precision
        self.piece = size.latent // LATENT_PIECES
        self.bottom = size.side // 8
        width = size.generator_width
        self.project = linear(self.piece, width * self.bottom**2)
        self.classes = nn.Embedding(CLASSES, size.class_width)
        nn.init.orthogonal_(self.classes.weight)
        self.blocks = nn.ModuleList(
            GeneratorBlock(self.piece + size.class_width, width) for _ in range(LATENT_PIECES - 1)
        )
        self.attention = Attention(width)
        self.to_rgb = nn.Sequential(
            nn.BatchNorm2d(width, eps=1e-4), nn.ReLU(inplace=True), conv(width, 3, 3), nn.Tanh()
        )

    def forward(self, latents, labels):
        with autocast(self.mixed_precision):
            first, *pieces = latents.split(self.piece, dim=1)
            classes = self.classes(labels)
            x = self.project(first).view(latents.size(0), -1, self.bottom, self.bottom)
            for index, (block, piece) in enumerate(zip(self.blocks, pieces, strict=True)):
                x = block(x, torch.cat([classes, piece], dim=1))
                if index == 1:
                    x = self.attention(x)
            return self.to_rgb(x)


class InputBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = conv(3, width, 3)
        self.conv2 = conv(width, width, 3)
        self.shortcut = conv(3, width, 1)
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.AvgPool2d(2)

    def forward(self, x):
        return self.pool(self.conv2(self.relu(self.conv1(x)))) + self.shortcut(self.pool(x))


class DiscriminatorBlock(nn.Module):
    def __init__(self, width, pools):
        super().__init__()
        self.conv1 = conv(width, width, 3)
        self.conv2 = conv(width, width, 3)
        self.shortcut = conv(width, width, 1) if pools else None
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.AvgPool2d(2)

    def forward(self, x):
        # The first ReLU is in place, so the shortcut sees its result too, as in the original.
        out = self.conv2(self.relu(self.conv1(self.relu(x))))
        if self.shortcut is None:
            return out + x
        return self.pool(out) + self.pool(self.shortcut(x))


class Discriminator(nn.Module):
    def __init__(self, size, mixed_precision=False):
        super().__init__()
        self.mixed_precision = mixed_precision
        width = size.discriminator_width
        self.blocks = nn.Sequential(
            InputBlock(width),
            Attention(width),
            DiscriminatorBlock(width, pools=True),
            DiscriminatorBlock(width, pools=False),
            DiscriminatorBlock(width, pools=False),
            nn.ReLU(inplace=True),
        )
        self.score = linear(width, 1)
        self.embed = linear(width, size.embedding)
        self.proxies = normalised(nn.Embedding(CLASSES, size.embedding))

    def forward(self, images, labels):
        with autocast(self.mixed_precision):
            features = self.blocks(images).sum(dim=(2, 3))
            return {
                "features": features,
                "score": self.score(features).squeeze(1),
                "embedding": F.normalize(self.embed(features), dim=1),
                "proxy": F.normalize(self.proxies(labels), dim=1),
                "labels": labels,
                # The original's other conditioning methods fill these.
                "class_logits": None,
                "twin_embedding": None,
                "twin_proxy": None,
            }


class GatherFromRanks(torch.autograd.Function):
    """Every rank's tensor. Only this rank's share of the gradient flows back."""

    @staticmethod
    def forward(ctx, tensor):
        gathered = [torch.zeros_like(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, tensor)
        return tuple(gathered)

    @staticmethod
    def backward(ctx, *gradients):
        return gradients[dist.get_rank()].clone()


class ContrastiveLoss(nn.Module):
    def __init__(self, distributed, temperature=1.0):
        super().__init__()
        self.distributed = distributed
        self.temperature = temperature

    def forward(self, embedding, proxy, labels, **_):
        if self.distributed:
            embedding, proxy, labels = (
                torch.cat(GatherFromRanks.apply(tensor)) for tensor in (embedding, proxy, labels)
            )
        cosines = F.cosine_similarity(embedding.unsqueeze(1), embedding.unsqueeze(0), dim=-1)
        to_others = torch.exp(without_diagonal(cosines) / self.temperature)
        same_class = without_diagonal(class_members(labels)[labels])
        to_proxy = torch.exp(F.cosine_similarity(embedding, proxy, dim=-1) / self.temperature)
        attracted = to_proxy + (same_class * to_others).sum(dim=1)
        return -torch.log(attracted / (to_proxy + to_others.sum(dim=1))).mean()


def class_members(labels):
    """A row for each class, with a one for each sample in it."""
    members = np.arange(CLASSES)[:, None] == labels.cpu().numpy()
    return torch.from_numpy(members.astype(np.int64)).to(labels.device)


def without_diagonal(matrix):
    rows = len(matrix)
    keep = torch.from_numpy(~np.eye(rows, dtype=bool)).to(matrix.device)
    return matrix[keep].view(rows, -1)


def unwrapped(model):
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    return model.module if isinstance(model, wrappers) else model


def set_trainable(model, trainable):
    for parameter in unwrapped(model).parameters():
        parameter.requires_grad = trainable


def track_statistics(model, track):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            module.track_running_stats = track


def spectral_values(model):
    with torch.no_grad():
        return [
            torch.dot(layer.weight_u, layer.weight_orig.flatten(1) @ layer.weight_v).item()
            for layer in model.modules()
            if hasattr(layer, "weight_orig")
        ]


def spread(model, options, device):
    if options.ddp and device.type == "cuda":
        return nn.parallel.DistributedDataParallel(
            ranks.with_sync_batch_norm(model), [device.index]
        )
    if options.ddp:
        return nn.parallel.DistributedDataParallel(model)  # SyncBatchNorm needs a GPU
    if len(options.device_ids) > 1:
        return nn.DataParallel(model, options.device_ids)
    return model


class Trainer:
    def __init__(self, size, batch, options, device):
        self.latent = size.latent
        self.batch = batch
        self.device = device
        self.mixed_precision = device.type == "cuda" and not options.float64
        self.toggles_statistics = not (options.ddp and self.mixed_precision)
        generator = Generator(size, self.mixed_precision).to(device)
        discriminator = Discriminator(size, self.mixed_precision).to(device)
        self.average = spread(copy.deepcopy(generator), options, device)
        self.generator = spread(generator, options, device)
        self.discriminator = spread(discriminator, options, device)
        self.generator_optimizer, self.discriminator_optimizer = (
            torch.optim.Adam(model.parameters(), lr=2e-4, betas=(0.5, 0.999), eps=1e-6)
            for model in (self.generator, self.discriminator)
        )
        self.contrastive = ContrastiveLoss(options.ddp)
        self.scaler = torch.amp.GradScaler(device.type)

    def focus_on(self, *, generator):
        set_trainable(self.generator, generator)
        set_trainable(self.discriminator, not generator)
        if self.toggles_statistics:
            track_statistics(self.generator, generator)

    def make_fakes(self):
        latents = torch.randn(self.batch, self.latent, device=self.device)
        labels = torch.randint(CLASSES, (self.batch,), device=self.device)
        return self.generator(latents, labels), labels

    def descend(self, loss, optimizer):
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)
        self.scaler.update()

    def update_discriminator(self, item):
        self.focus_on(generator=False)
        for images, labels in zip(*(tensor.split(self.batch) for tensor in item), strict=True):
            self.discriminator_optimizer.zero_grad()
            with autocast(self.mixed_precision):
                images = images.to(self.device, non_blocking=True)
                labels = labels.to(self.device, non_blocking=True)
                fakes, fake_labels = self.make_fakes()
                real = self.discriminator(images, labels)
                fake = self.discriminator(fakes, fake_labels)
                loss = F.relu(1 - real["score"]).mean() + F.relu(1 + fake["score"]).mean()
                loss = loss + self.contrastive(**real)
            self.descend(loss, self.discriminator_optimizer)
        return loss

    def update_generator(self):
        self.focus_on(generator=True)
        self.generator_optimizer.zero_grad()
        with autocast(self.mixed_precision):
            fake = self.discriminator(*self.make_fakes())
            loss = -fake["score"].mean() + self.contrastive(**fake)
        self.descend(loss, self.generator_optimizer)
        return loss

    def update_average(self, decay):
        source, target = self.generator, self.average
        with torch.no_grad():
            for averaged, current in zip(target.parameters(), source.parameters(), strict=True):
                averaged.copy_(current.lerp(averaged, decay))
            for averaged, current in zip(target.buffers(), source.buffers(), strict=True):
                is_counter = not current.is_floating_point()
                averaged.copy_(current if is_counter else current.lerp(averaged, decay))

    def states(self):
        names = ("generator", "discriminator", "average")
        return {name: unwrapped(getattr(self, name)).state_dict() for name in names}

    def checkpoint(self):
        return self.states() | {
            "generator_optimizer": self.generator_optimizer.state_dict(),
            "discriminator_optimizer": self.discriminator_optimizer.state_dict(),
        }


def make_sums_exact():
    """Give each weight one gradient from each of D's two calls: a sum of two has no order."""
    torch.set_autocast_cache_enabled(False)  # or the two calls share a cast
    compute = SpectralNorm.compute_weight

    def from_alias(norm, layer, do_power_iteration):
        alias = layer.weight_orig.view_as(layer.weight_orig)
        parts = SimpleNamespace(weight_orig=alias, weight_u=layer.weight_u, weight_v=layer.weight_v)
        return compute(norm, parts, do_power_iteration)

    SpectralNorm.compute_weight = from_alias


def train(rank, options, folder):
    if options.exact_sums:
        make_sums_exact()
    size = sized(SIZES, options)
    device = set_up(options, rank=rank)
    batch = size.batch // ranks.join(rank, options, device, folder)
    clock, results = Clock(options, device), Results(options)

    length = clock.total * DISCRIMINATOR_UPDATES * size.batch + size.batch
    images = Images(length, size.side, seed=options.seed)
    order = {"sampler": DistributedSampler(images)} if options.ddp else {"shuffle": True}
    loader = make_loader(images, DISCRIMINATOR_UPDATES * batch, options, drop_last=True, **order)
    trainer = Trainer(size, batch, options, device)

    # The original starts averaging at step 1,000 and saves every 2,000. Here both take an epoch.
    period = options.epoch_steps
    for step, item in enumerate(clock.over(loader), 1):
        discriminator_loss = trainer.update_discriminator(item)
        generator_loss = trainer.update_generator()
        trainer.update_average(0.9999 if step > period else 0.0)
        results.add("discriminator", discriminator_loss)
        results.add("generator", generator_loss)
        if rank == 0 and step % min(100, period) == 0:
            values = spectral_values(trainer.generator) + spectral_values(trainer.discriminator)
            print(
                f"step {step}: D {discriminator_loss.item():.4f}, G {generator_loss.item():.4f}, "
                f"largest of {len(values)} spectral values {max(values):.3f}"
            )
        if rank == 0 and step % period == 0:
            torch.save(trainer.checkpoint(), folder / "checkpoint.pt")

    if rank == 0:
        clock.report()
        results.save(**trainer.states())


def main():
    parser = make_parser(__doc__)
    ranks.add_option(parser)
    parser.add_argument("--exact-sums", action="store_true", help="for comparing to the last bit")
    options = parse(parser)
    ranks.start(train, parser, options, sized(SIZES, options).batch)


if __name__ == "__main__":
    main()
