"""What observing costs a step outside the profiler's window, and how it grows over a long run.

A plain process and an observed one take turns of some 40 ms on one core (`turns.py`), and a figure
is the median of several such pairs. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile

from runner import table

DOCTOR = (sys.executable, "-m", "paceline", "doctor")
TURNS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "turns.py")
# Width, depth, batch, steps a turn and turns.
MODELS = {
    "tiny": (8, 1, 8, 100, 120),
    "deep and narrow": (16, 200, 16, 3, 120),
    "wide": (512, 4, 256, 2, 120),
}
HEADINGS = ("", "model", "plain, ms", "extra, ms", "extra", "range, ms", "attributed")
LONG_RUN = """
import sys, torch
model = torch.nn.Linear(4, 1)
optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 4)
for step in range(int(sys.argv[1])):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


def pair(name, is_observed):
    """The ms a step of a plain process and of its partner, and the share of time attributed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        one, other, saved = (os.path.join(folder, each) for each in ("one", "other", "run.json"))
        os.mkfifo(one)
        os.mkfifo(other)
        stack.enter_context(open(one, "r+b", buffering=0)).write(b".")  # the first turn
        script = [TURNS, *map(str, MODELS[name])]
        doctor = [*DOCTOR, "--json", saved] if is_observed else [sys.executable]
        processes = []
        for command in ([sys.executable, *script, one, other], [*doctor, *script, other, one]):
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            stack.callback(process.terminate)
            processes.append(process)
        plain, partner = (float(each.communicate(timeout=300)[0]) for each in processes)
        if not is_observed:
            return plain, partner, None
        with open(saved) as file:
            return plain, partner, json.load(file)["walls"][0]["attributed"]


def overhead(name, rounds, is_observed):
    plains, partners, shares = zip(*(pair(name, is_observed) for _ in range(rounds)), strict=True)
    extras = sorted(partner - plain for plain, partner in zip(plains, partners, strict=True))
    plain, extra = statistics.median(plains), statistics.median(extras)
    figures = (f"{plain:.2f}", f"{extra:.3f}", f"{extra / plain:.1%}")
    figures += (f"{extras[0]:.2f} to {extras[-1]:.2f}",)
    if not is_observed:
        return ("", name, *figures, "")
    met = extra <= max(0.02 * plain, 0.2) and min(shares) >= 0.95
    return ("met" if met else "MISSED", name, *figures, f"{min(shares):.1%}")


def growth(steps):
    """The saved file's bytes, and the observed process's at its end."""
    with tempfile.TemporaryDirectory() as folder:
        script, saved = os.path.join(folder, "long.py"), os.path.join(folder, "run.json")
        with open(script, "w") as file:
            file.write(LONG_RUN)
        command = [*DOCTOR, "--json", saved, script, str(steps)]
        subprocess.run(command, check=True, capture_output=True)
        with open(saved) as file:
            (rank,) = json.load(file)["run"]["ranks"]
        return os.path.getsize(saved), rank["bins"][-1]["host_bytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--control", action="store_true", help="observe neither, to see the noise")
    parser.add_argument("--long", action="store_true", help="a million steps instead")
    options = parser.parse_args()
    if options.long:
        (short_file, short), (long_file, long) = growth(10_000), growth(1_000_000)
        print(f"10,000 steps: a file of {short_file:,} bytes, {short / 2**20:.1f} MiB resident")
        print(f"1,000,000 steps: a file of {long_file:,} bytes, {long / 2**20:.1f} MiB resident")
        return int(long_file > 1.5 * short_file or long > short + 16 * 2**20)
    rows = []
    for name in MODELS:
        rows.append(overhead(name, options.rounds, not options.control))
        print(*rows[-1], file=sys.stderr)
    print(table.aligned([HEADINGS, *rows]))
    return int(any(row[0] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
