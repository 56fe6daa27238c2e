"""A small vision transformer in a loop of its own, under Accelerate, with accumulated gradients."""

import shared
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader


class VisionTransformer(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoder(tokens).mean(1))


def train(accelerator, options):
    layers, width, batch = (2, 16, 8) if options.tiny else (6, 192, 64)
    network = VisionTransformer(layers, width)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    images = shared.images(options.steps * batch * accelerator.num_processes)
    model, optimizer, schedule, loader = accelerator.prepare(
        network, optimizer, schedule, DataLoader(images, batch, shuffle=True)
    )
    stopwatch = shared.Stopwatch(options.steps)
    for images, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(images), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        stopwatch()
    if accelerator.is_main_process:
        stopwatch.finish(network, options)


def main():
    options = shared.parse(__doc__, precision=("no", "fp16", "bf16"))
    accelerator = Accelerator(
        mixed_precision=options.precision,
        gradient_accumulation_steps=2,
        cpu=not torch.cuda.is_available(),
    )
    train(accelerator, options)
    accelerator.free_memory()  # PyTorch can deadlock if a DDP model outlives its Gloo group
    accelerator.end_training()


if __name__ == "__main__":
    main()
