"""Train a deep, narrow network on synthetic data: python train.py STEPS RESULTS.json

Its layers are so small that the device finishes each before Python can launch the next.
"""

import json
import sys
import time

import torch
from torch import nn

WIDTH, DEPTH, CLASSES, BATCH = 16, 40, 10, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.activation = nn.Tanh()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        update: torch.Tensor = self.activation(self.linear(self.norm(x)))
        return x + 0.1 * update


class DeepNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(x))
        return logits


def main(steps: int, results: str) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)  # tensors this small gain nothing from more
    torch.manual_seed(0)
    model = DeepNet().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    inputs = torch.randn(steps, BATCH, WIDTH, device=device)
    labels = (inputs @ torch.randn(WIDTH, CLASSES, device=device)).argmax(-1)

    losses, step_ms = [], []
    for x, y in zip(inputs, labels, strict=True):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # waits for the device, so the time covers the whole step
        step_ms.append(1000 * (time.perf_counter() - start))

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    with open(results, "w", encoding="utf-8") as file:
        json.dump({"device": name, "step_ms": step_ms, "losses": losses, "weights": weights}, file)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
