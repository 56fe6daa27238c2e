"""CondenseNet-86 on CIFAR-shaped data: a DenseNet that prunes its 1x1 convs inside forward.

After CondenseNet by Huang, Liu, van der Maaten and Weinberger.
"""

import math
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from common.clock import Clock
from common.data import CLASSES, cifar_loader
from common.metrics import top1_and_top5
from common.options import make_parser, parse, set_up, sized
from common.results import Results

GROUPS = 4
STAGE_STARTS = (1 / 6, 1 / 3, 1 / 2)
UNTIMED_EPOCH_STEPS = 4  # training steps an epoch when the clock follows validation


@dataclass(frozen=True)
class Size:
    layers: int  # in each dense block
    growths: tuple[int, int, int]
    side: int
    batch: int
    last_batch: int


SIZES = {
    "full": Size(layers=14, growths=(8, 16, 32), side=32, batch=64, last_batch=16),
    "tiny": Size(layers=2, growths=(4, 4, 8), side=8, batch=16, last_batch=8),
}


class LearnedGroupConv(nn.Module):
    """Batch norm, ReLU and a masked 1x1 conv whose groups each drop their weakest inputs."""

    progress = 0.0

    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.register_buffer("mask", torch.ones(outputs, inputs, 1, 1))
        self.register_buffer("stage", torch.zeros(1))
        self.register_buffer("pruned", torch.zeros(1))

    def forward(self, x):
        due = 0
        for start in STAGE_STARTS:
            if LearnedGroupConv.progress >= start:
                due += 1
        if not (self.stage == due).all():
            self.stage.fill_(due)
            self.prune(due * self.conv.in_channels // 4 - int(self.pruned[0]))
        x = self.relu(self.norm(x))
        return F.conv2d(x, self.conv.weight * self.mask)

    def prune(self, more):
        strength = (self.conv.weight * self.mask).abs().flatten(1)
        for group in range(GROUPS):
            # Inputs already pruned have no strength, so they sort first.
            order = strength[group::GROUPS].sum(0).sort().indices
            for channel in order[int(self.pruned[0]) : int(self.pruned[0]) + more]:
                self.mask[group::GROUPS, channel].fill_(0)
        self.pruned.add_(more)


class DenseLayer(nn.Module):
    def __init__(self, inputs, growth):
        super().__init__()
        self.learned = LearnedGroupConv(inputs, 4 * growth)
        self.grouped = nn.Sequential(
            nn.BatchNorm2d(4 * growth),
            nn.ReLU(inplace=True),
            nn.Conv2d(4 * growth, growth, 3, padding=1, groups=GROUPS, bias=False),
        )

    def forward(self, x):
        return torch.cat([x, self.grouped(self.learned(x))], 1)


class CondenseNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        channels = 2 * size.growths[0]
        self.features = nn.Sequential(nn.Conv2d(3, channels, 3, padding=1, bias=False))
        for block, growth in enumerate(size.growths):
            if block:
                self.features.append(nn.AvgPool2d(2))
            layers = (DenseLayer(channels + n * growth, growth) for n in range(size.layers))
            self.features.append(nn.Sequential(*layers))
            channels += size.layers * growth
        self.features.extend(
            [nn.BatchNorm2d(channels), nn.ReLU(inplace=True), nn.AvgPool2d(size.side // 4)]
        )
        self.classifier = nn.Linear(channels, CLASSES)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, x, progress=None):
        if progress is not None:
            LearnedGroupConv.progress = progress
        features = self.features(x)
        return self.classifier(features.view(features.size(0), -1))


def progress_by_step(clock):
    """The fraction of training done at each step.

    Pruning takes three steps of a real run's 234,600, so it does not belong in a short window.
    If steps follow the window, they get all three stage changes.
    """
    after = clock.total - clock.window_end
    share = 1 / 8 if after else 1
    for step in range(clock.window_end):
        yield share * step / clock.window_end
    for step in range(after):
        yield share + (1 - share) * (step + 1) / (after + 1)


def train(batches, progresses, model, criterion, optimizer, device, results):
    model.train()
    for index, (images, labels) in enumerate(batches):
        progress = next(progresses)
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * (1 + math.cos(math.pi * progress))
        labels = labels.to(device, non_blocking=True)
        logits = model(images, progress)  # the wrapper moves the images
        loss = criterion(logits, labels)
        top1, top5 = top1_and_top5(logits.data, labels)
        loss_value, top1, top5 = loss.item(), top1.item(), top5.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if index % 10 == 0:
            print(f"batch {index}: loss {loss_value:.4f}, top-1 {top1:.1f}, top-5 {top5:.1f}")
        results.add("train", loss_value)


def validate(batches, model, criterion, device, results):
    """Autograd stays on, as in the original."""
    model.eval()
    for index, (images, labels) in enumerate(batches):
        labels = labels.to(device, non_blocking=True)
        logits = model(images)
        loss = criterion(logits, labels)
        top1, top5 = top1_and_top5(logits.data, labels)
        loss_value, top1, top5 = loss.item(), top1.item(), top5.item()
        if index % 10 == 0:
            print(f"validation {index}: loss {loss_value:.4f}, top-1 {top1:.1f}, top-5 {top5:.1f}")
        results.add("validation", loss_value)


def main():
    parser = make_parser(__doc__)
    parser.add_argument(
        "--timed",
        choices=("training", "validation"),
        default="training",
        help="the loop whose batches count as steps",
    )
    options = parse(parser)
    size = sized(SIZES, options)
    device = set_up(options, cudnn_benchmark=True)
    clock, results = Clock(options, device), Results(options)

    if options.timed == "training":
        train_batches, test_batches = options.epoch_steps, options.validation_batches
        over_training, over_validation = clock.over, iter
        progresses = progress_by_step(clock)
    else:
        train_batches, test_batches = UNTIMED_EPOCH_STEPS, options.epoch_steps
        over_training, over_validation = iter, clock.over
        progresses = (step / (clock.epochs * train_batches) for step in count())
    train_loader = cifar_loader(size, train_batches, options, train=True)
    test_loader = cifar_loader(size, test_batches, options, train=False)

    model = nn.DataParallel(CondenseNet(size), options.device_ids).to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4
    )

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(clock.epochs):
            batches = over_training(train_loader)
            train(batches, progresses, model, criterion, optimizer, device, results)
            if clock.done:
                break
            validate(over_validation(test_loader), model, criterion, device, results)
            checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(checkpoint, Path(folder, "checkpoint.pt"))

    model = model.cpu().module
    clock.report()
    results.save(model=model.state_dict())


if __name__ == "__main__":
    main()
