"""Takes one small training step, then describes the machine in the JSON file given."""

import json
import os
import platform
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(6, 6)).to(device)
    model(torch.ones(2, 3, 8, 8, device=device)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    machine = {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cores": os.cpu_count(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    Path(sys.argv[1]).write_text(json.dumps(machine))
