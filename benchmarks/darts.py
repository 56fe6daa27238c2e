"""Second-order differentiable architecture search on CIFAR-shaped data.

After the search script of pt.darts, an implementation of DARTS by Liu, Simonyan and Yang.
"""

import copy
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel._functions import Broadcast

from common.clock import Clock
from common.data import CLASSES, cifar_loader
from common.metrics import top1_and_top5
from common.options import make_parser, parse, set_up, sized
from common.results import Results

OPERATIONS = 8
MOMENTUM = 0.9
WEIGHT_DECAY = 3e-4


@dataclass(frozen=True)
class Size:
    cells: int
    nodes: int
    width: int
    side: int
    batch: int
    last_batch: int


SIZES = {
    "full": Size(cells=8, nodes=4, width=16, side=32, batch=64, last_batch=40),
    "tiny": Size(cells=3, nodes=2, width=1, side=8, batch=8, last_batch=5),
}


def norm(channels):
    return nn.BatchNorm2d(channels, affine=False)


def depthwise_block(channels, kernel, stride, dilation=1):
    padding = dilation * (kernel // 2)
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        norm(channels),
    )


def separable(channels, kernel, stride):
    return nn.Sequential(
        depthwise_block(channels, kernel, stride), depthwise_block(channels, kernel, 1)
    )


def pointwise_block(inputs, outputs):
    return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 1, bias=False), norm(outputs))


class FactorizedReduce(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.relu = nn.ReLU()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False)
        self.norm = norm(outputs)

    def forward(self, x):
        x = self.relu(x)
        return self.norm(torch.cat([self.even(x), self.odd(x[:, :, 1:, 1:])], dim=1))


class Zero(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        if self.stride > 1:
            x = x[:, :, :: self.stride, :: self.stride]
        return x * 0.0


class Edge(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        self.operations = nn.ModuleList(
            [
                nn.Sequential(nn.MaxPool2d(3, stride, 1), norm(channels)),
                nn.Sequential(nn.AvgPool2d(3, stride, 1, count_include_pad=False), norm(channels)),
                nn.Identity() if stride == 1 else FactorizedReduce(channels, channels),
                separable(channels, 3, stride),
                separable(channels, 5, stride),
                depthwise_block(channels, 3, stride, dilation=2),
                depthwise_block(channels, 5, stride, dilation=2),
                Zero(stride),
            ]
        )

    def forward(self, x, weights):
        return sum(w * operation(x) for w, operation in zip(weights, self.operations, strict=True))


class Cell(nn.Module):
    def __init__(self, nodes, older, newer, channels, reduces, follows_reduction):
        super().__init__()
        self.reduces = reduces
        adapt = FactorizedReduce if follows_reduction else pointwise_block
        self.adapt_older = adapt(older, channels)
        self.adapt_newer = pointwise_block(newer, channels)
        self.nodes = nn.ModuleList(
            nn.ModuleList(
                Edge(channels, 2 if reduces and source < 2 else 1) for source in range(2 + node)
            )
            for node in range(nodes)
        )

    def forward(self, older, newer, weights):
        states = [self.adapt_older(older), self.adapt_newer(newer)]
        for edges, rows in zip(self.nodes, weights, strict=True):
            incoming = zip(edges, states, rows, strict=True)
            states.append(sum(edge(state, row) for edge, state, row in incoming))
        return torch.cat(states[2:], dim=1)


class SearchNetwork(nn.Module):
    def __init__(self, size):
        super().__init__()
        channels = size.width
        older = newer = 3 * channels
        self.stem = nn.Sequential(
            nn.Conv2d(3, newer, 3, padding=1, bias=False), nn.BatchNorm2d(newer)
        )
        self.cells = nn.ModuleList()
        reductions = (size.cells // 3, 2 * size.cells // 3)
        for index in range(size.cells):
            reduces = index in reductions
            if reduces:
                channels *= 2
            follows_reduction = index - 1 in reductions
            self.cells.append(Cell(size.nodes, older, newer, channels, reduces, follows_reduction))
            older, newer = newer, size.nodes * channels
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(newer, CLASSES)

    def forward(self, x, normal, reduction):
        older = newer = self.stem(x)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, reduction if cell.reduces else normal)
        return self.classifier(self.pool(newer).view(x.size(0), -1))


def broadcast(tensors, device_ids):
    """A differentiable copy of the list `tensors` for each device."""
    copies = Broadcast.apply(device_ids, *tensors)
    return [copies[start : start + len(tensors)] for start in range(0, len(copies), len(tensors))]


class SearchController(nn.Module):
    """Owns the network and the alphas, and spreads a batch over the GPUs."""

    def __init__(self, size, device_ids):
        super().__init__()
        self.device_ids = device_ids
        self.normal, self.reduction = (
            nn.ParameterList(1e-3 * torch.randn(2 + n, OPERATIONS) for n in range(size.nodes))
            for _ in range(2)
        )
        self.network = SearchNetwork(size)
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, x):
        normal = [alpha.softmax(dim=-1) for alpha in self.normal]
        reduction = [alpha.softmax(dim=-1) for alpha in self.reduction]
        if len(self.device_ids) <= 1:
            return self.network(x, normal, reduction)
        shares = nn.parallel.scatter(x, self.device_ids)
        devices = self.device_ids[: len(shares)]
        inputs = zip(shares, broadcast(normal, devices), broadcast(reduction, devices), strict=True)
        replicas = nn.parallel.replicate(self.network, devices)
        outputs = nn.parallel.parallel_apply(replicas, list(inputs), devices=devices)
        return nn.parallel.gather(outputs, devices[0])

    def loss(self, images, labels):
        return self.criterion(self.forward(images), labels)

    def weights(self):
        return self.network.parameters()

    def alphas(self):
        return [*self.normal, *self.reduction]


class Architect:
    """Works out the alphas' gradient through one unrolled step of the weights."""

    def __init__(self, model, weight_optimizer):
        self.model = model
        self.virtual = copy.deepcopy(model)
        self.weight_optimizer = weight_optimizer

    def set_alpha_gradients(self, training, held_out, lr):
        self.step_virtual_model(training, lr)
        alphas, weights = self.virtual.alphas(), list(self.virtual.weights())
        gradients = torch.autograd.grad(self.virtual.loss(*held_out), alphas + weights)
        direct, direction = gradients[: len(alphas)], gradients[len(alphas) :]
        corrections = self.corrections(training, direction)
        with torch.no_grad():
            for alpha, first, second in zip(self.model.alphas(), direct, corrections, strict=True):
                alpha.grad = first - lr * second

    def step_virtual_model(self, training, lr):
        gradients = torch.autograd.grad(self.model.loss(*training), list(self.model.weights()))
        with torch.no_grad():
            triples = zip(self.model.weights(), self.virtual.weights(), gradients, strict=True)
            for weight, virtual, gradient in triples:
                velocity = self.weight_optimizer.state[weight].get("momentum_buffer", 0.0)
                update = velocity * MOMENTUM + gradient + WEIGHT_DECAY * weight
                virtual.copy_(weight - lr * update)
            for alpha, virtual in zip(self.model.alphas(), self.virtual.alphas(), strict=True):
                virtual.copy_(alpha)

    def corrections(self, training, direction):
        epsilon = 0.01 / torch.cat([part.reshape(-1) for part in direction]).norm()
        with torch.no_grad():
            for weight, part in zip(self.model.weights(), direction, strict=True):
                weight += epsilon * part
        ahead = torch.autograd.grad(self.model.loss(*training), self.model.alphas())
        with torch.no_grad():
            for weight, part in zip(self.model.weights(), direction, strict=True):
                weight -= 2.0 * epsilon * part
        behind = torch.autograd.grad(self.model.loss(*training), self.model.alphas())
        with torch.no_grad():
            for weight, part in zip(self.model.weights(), direction, strict=True):
                weight += epsilon * part
        # The paper divides by epsilon. pt.darts multiplies, and this follows it.
        return [(a - b) / 2.0 * epsilon for a, b in zip(ahead, behind, strict=True)]


def train(batches, architect, alpha_optimizer, lr, device, results):
    model, weight_optimizer = architect.model, architect.weight_optimizer
    model.train()
    history = []
    for index, pair in enumerate(batches):
        training, held_out = ([t.to(device, non_blocking=True) for t in batch] for batch in pair)

        alpha_optimizer.zero_grad()
        architect.set_alpha_gradients(training, held_out, lr)
        alpha_optimizer.step()

        images, labels = training
        weight_optimizer.zero_grad()
        logits = model(images)
        loss = model.criterion(logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.weights(), 5.0)
        weight_optimizer.step()

        top1, top5 = top1_and_top5(logits, labels)
        history.append((loss.item(), top1.item(), top5.item()))
        print(
            f"batch {index}: loss {loss.item():.4f}, "
            f"top-1 {top1.item():.1f}, top-5 {top5.item():.1f}"
        )
    for loss, _, _ in history:
        results.add("train", loss)


def validate(batches, model, device, results):
    model.eval()
    with torch.no_grad():
        for index, batch in enumerate(batches):
            images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            logits = model(images)
            loss = model.criterion(logits, labels).item()
            top1, top5 = (value.item() for value in top1_and_top5(logits, labels))
            print(f"validation {index}: loss {loss:.4f}, top-1 {top1:.1f}, top-5 {top5:.1f}")
            results.add("validation", loss)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--full-width", action="store_true", help="the real channels at any size")
    options = parse(parser)
    size = sized(SIZES, options)
    if options.full_width:
        size = replace(size, width=SIZES["full"].width)
    device = set_up(options, cudnn_benchmark=True)
    clock, results = Clock(options, device), Results(options)

    train_loader = cifar_loader(size, options.epoch_steps, options, train=True)
    held_out_loader = cifar_loader(size, options.epoch_steps, options, train=True, seed=1)
    test_loader = cifar_loader(size, options.validation_batches, options, train=False)
    model = SearchController(size, options.device_ids).to(device)
    weight_optimizer = torch.optim.SGD(
        model.weights(), lr=0.025, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY
    )
    alpha_optimizer = torch.optim.Adam(
        model.alphas(), lr=3e-4, betas=(0.5, 0.999), weight_decay=1e-3
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(weight_optimizer, 50, eta_min=0.001)
    architect = Architect(model, weight_optimizer)

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(clock.epochs):
            for alpha in model.alphas():
                print(alpha.softmax(dim=-1))
            batches = clock.over(zip(train_loader, held_out_loader, strict=True))
            train(batches, architect, alpha_optimizer, scheduler.get_last_lr()[0], device, results)
            if clock.done:
                break
            scheduler.step()
            validate(test_loader, model, device, results)
            torch.save(model, Path(folder, "checkpoint.pt"))

    clock.report()
    results.save(model=model.state_dict(), virtual=architect.virtual.state_dict())


if __name__ == "__main__":
    main()
