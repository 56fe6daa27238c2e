"""ResNet-50 on ImageNet-shaped data. A control: the GPU is busy, so there is little to gain.

The network is He et al.'s, with each stride on the 3x3 conv as in torchvision.
"""

from dataclasses import dataclass
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import nn

from common.clock import Clock
from common.options import make_parser, parse, set_up, sized
from common.results import Results


@dataclass(frozen=True)
class Size:
    units: tuple[int, ...]
    width: int
    classes: int
    side: int
    batch: int


SIZES = {
    "full": Size(units=(3, 4, 6, 3), width=64, classes=1000, side=224, batch=256),
    "tiny": Size(units=(2, 1), width=4, classes=10, side=16, batch=8),
}


def conv_norm(inputs, outputs, kernel, stride=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Unit(nn.Module):
    def __init__(self, inputs, inner, stride):
        super().__init__()
        outputs = 4 * inner
        self.branch = nn.Sequential(
            conv_norm(inputs, inner, 1),
            nn.ReLU(inplace=True),
            conv_norm(inner, inner, 3, stride),
            nn.ReLU(inplace=True),
            conv_norm(inner, outputs, 1),
        )
        self.shortcut = (
            nn.Identity() if inputs == outputs else conv_norm(inputs, outputs, 1, stride)
        )

    def forward(self, x):
        out = self.branch(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


class ResNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        channels = size.width
        self.features = nn.Sequential(
            conv_norm(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        for stage, units in enumerate(size.units):
            inner = size.width * 2**stage
            for unit in range(units):
                self.features.append(Unit(channels, inner, 2 if stage and not unit else 1))
                channels = 4 * inner
        self.classifier = nn.Linear(channels, size.classes)

    def forward(self, x):
        return self.classifier(self.features(x).mean(dim=(2, 3)))


def ready_batch(size, device):
    """Made once and pinned: no loader could keep up with the GPU at this size."""
    images = torch.randn(size.batch, 3, size.side, size.side)
    labels = torch.randint(size.classes, (size.batch,))
    return (images.pin_memory(), labels.pin_memory()) if device.type == "cuda" else (images, labels)


def main():
    options = parse(make_parser(__doc__))
    size = sized(SIZES, options)
    device = set_up(options)
    clock, results = Clock(options, device), Results(options)

    batches = [ready_batch(size, device) for _ in range(2)]
    model = ResNet(size).to(device)
    if len(options.device_ids) > 1:
        model = nn.DataParallel(model, options.device_ids)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)

    for images, labels in clock.over(cycle(batches)):
        logits = model(images.to(device, non_blocking=True))
        loss = F.cross_entropy(logits, labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {clock.step}: loss {loss.item():.4f}")
        results.add("train", loss)

    clock.report()
    results.save(model=model.state_dict())


if __name__ == "__main__":
    main()
