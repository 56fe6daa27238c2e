"""A 1,001-layer pre-activation ResNet on CIFAR-shaped data.

After the script in a PyTorch bug report on slow nn.DataParallel; the network is He et al.'s
("Identity Mappings in Deep Residual Networks") with a batch norm on each projection shortcut.
"""

from dataclasses import dataclass, replace

import torch
from torch import nn

from common import ranks
from common.clock import Clock
from common.data import CLASSES, cifar_loader
from common.metrics import top1_and_top5
from common.options import make_parser, parse, set_up, sized
from common.results import Results


@dataclass(frozen=True)
class Size:
    units: int  # in each of the three stages
    width: int
    side: int
    batch: int
    last_batch: int


SIZES = {
    "full": Size(units=111, width=16, side=32, batch=64, last_batch=16),
    "tiny": Size(units=2, width=4, side=8, batch=16, last_batch=8),
}


class Bottleneck(nn.Module):
    def __init__(self, inputs, inner, stride):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, inner, 1, stride, bias=False)
        self.bn2 = nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, inner, 3, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(inner)
        self.conv3 = nn.Conv2d(inner, 4 * inner, 1, bias=False)
        self.relu = nn.ReLU(inplace=True)
        self.projection = None
        if inputs != 4 * inner:
            self.projection = nn.Sequential(
                nn.Conv2d(inputs, 4 * inner, 1, stride, bias=False), nn.BatchNorm2d(4 * inner)
            )

    def forward(self, x):
        out = self.relu(self.bn1(x))
        shortcut = x if self.projection is None else self.projection(out)
        out = self.conv1(out)
        out = self.conv2(self.relu(self.bn2(out)))
        out = self.conv3(self.relu(self.bn3(out)))
        out += shortcut
        return out


class PreActResNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.stem = nn.Conv2d(3, size.width, 3, padding=1, bias=False)
        self.stages = nn.Sequential()
        channels = size.width
        for stage, stride in enumerate((1, 2, 2)):
            inner = size.width * 2**stage
            first = Bottleneck(channels, inner, stride)
            channels = 4 * inner
            rest = (Bottleneck(channels, inner, 1) for _ in range(size.units - 1))
            self.stages.append(nn.Sequential(first, *rest))
        self.bn = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.AvgPool2d(size.side // 4)
        self.classifier = nn.Linear(channels, CLASSES)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, x):
        x = self.stages(self.stem(x))
        x = self.pool(self.relu(self.bn(x)))
        return self.classifier(x.view(x.size(0), -1))


def set_learning_rate(optimizer, progress):
    """Tenfold falls at epochs 80 and 120 of 200, in proportion for a shorter run."""
    falls = (progress >= 80 / 200) + (progress >= 120 / 200)
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * 0.1**falls


def train(batches, model, criterion, optimizer, device, results):
    model.train()
    for index, (images, labels) in enumerate(batches):
        images = images.to(device, non_blocking=True)
        labels = labels.to(device, non_blocking=True)
        logits = model(images)
        loss = criterion(logits, labels)
        top1, top5 = top1_and_top5(logits.data, labels)
        loss_value, top1, top5 = loss.item(), top1.item(), top5.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"batch {index}: loss {loss_value:.4f}, top-1 {top1:.1f}, top-5 {top5:.1f}")
        results.add("train", loss_value)


def validate(batches, model, criterion, device, results):
    """Autograd stays on, as in the original."""
    model.eval()
    for index, (images, labels) in enumerate(batches):
        images = images.to(device, non_blocking=True)
        labels = labels.to(device, non_blocking=True)
        logits = model(images)
        loss = criterion(logits, labels)
        top1, top5 = top1_and_top5(logits.data, labels)
        loss_value, top1, top5 = loss.item(), top1.item(), top5.item()
        print(f"validation {index}: loss {loss_value:.4f}, top-1 {top1:.1f}, top-5 {top5:.1f}")
        results.add("validation", loss_value)


def spread(model, options):
    if options.ddp:
        ids = options.device_ids if torch.cuda.is_available() else None
        return nn.parallel.DistributedDataParallel(model, ids)
    return nn.DataParallel(model, options.device_ids)


def work(rank, options, folder):
    size = sized(SIZES, options)
    if options.full_depth:
        size = replace(size, units=SIZES["full"].units)
    device = set_up(options, cudnn_benchmark=True, rank=rank)
    size = replace(size, batch=size.batch // ranks.join(rank, options, device, folder))
    clock, results = Clock(options, device), Results(options)

    train_loader = cifar_loader(size, options.epoch_steps, options, train=True, seed=rank)
    test_loader = cifar_loader(size, options.validation_batches, options, train=False)
    model = spread(PreActResNet(size).to(device), options)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4
    )

    for epoch in range(clock.epochs):
        set_learning_rate(optimizer, epoch / clock.epochs)
        train(clock.over(train_loader), model, criterion, optimizer, device, results)
        if clock.done:
            break
        # DDP would wait for a backward pass after each call, since autograd stays on.
        validate(test_loader, model.module if options.ddp else model, criterion, device, results)
        checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        if rank == 0:
            torch.save(checkpoint, folder / "checkpoint.pt")

    if rank == 0:
        clock.report()
        results.save(model=model.state_dict())


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--full-depth", action="store_true", help="1,001 layers at any size")
    ranks.add_option(parser)
    options = parse(parser)
    ranks.start(work, parser, options, sized(SIZES, options).batch)


if __name__ == "__main__":
    main()
