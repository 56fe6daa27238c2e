"""Check the plan against two real CPU ranks under DDP, over a link of limited speed.

The ranks run in a network namespace of their own, whose loopback `tc` slows down, so the machine's
network is not touched. It needs Linux, `unshare` and iproute2. The exit status is 1 on a miss.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import paceline

SCRIPT = Path(__file__).with_name("perceptron.py")
TOLERANCE, STEPS, TIME_LIMIT = 0.15, 12, 300
# Width, depth, batch, and GB/s each way. Sending takes from 40% of the step to nearly all.
CASES = ((512, 4, 64, 0.005), (1024, 4, 256, 0.025), (1024, 16, 512, 0.05), (1024, 4, 2048, 0.05))


def planned(arguments, gb_s):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plan.json")
        options = ["--gpus", "2", "--link", str(gb_s), "--json", file]
        command = [sys.executable, "-m", "paceline", "plan", *options, SCRIPT, *arguments, "30"]
        subprocess.run(command, check=True, capture_output=True, timeout=TIME_LIMIT)
        phase = json.loads(file.read_text())["phases"][0]
    wanted = ("per_gpu", "ddp", 2)
    (row,) = (r for r in phase["rows"] if (r["fixed"], r["strategy"], r["gpus"]) == wanted)
    return phase["observed"], row["step_ms"]


def measured(arguments, gb_s):
    rate = f"{2 * 8000 * gb_s:g}mbit"  # both directions share a loopback's one queue
    limit = f"ip link set lo up && tc qdisc add dev lo root tbf rate {rate} burst 256kb latency 1s"
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    ranks = 'RANK=1 "$@" & RANK=0 "$@"; wait'
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", f"{limit} || exit; {ranks}", "sh"]
    done = subprocess.run(
        [*command, sys.executable, SCRIPT, *arguments, str(STEPS)],
        env=os.environ | job | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    if len(done.stdout.split()) != 2:
        sys.exit(f"the ranks did not both finish:\n{done.stderr}")
    return statistics.fmean(map(float, done.stdout.split()))


def main():
    is_missed = False
    for width, depth, batch, gb_s in CASES:
        arguments = [str(each) for each in (width, depth, batch)]
        (alone, plan_ms), true_ms = planned(arguments, gb_s), measured(arguments, gb_s)
        facts = {"batch": batch, "params": alone["gradient_bytes"] // 4, "tensors": 2 * depth}
        guess = paceline.predict(step_ms=alone["step_ms"], link=gb_s, gpus_per_node=2, **facts)
        errors = [ms / true_ms - 1 for ms in (plan_ms, guess.step_ms)]
        misses = max(map(abs, errors)) > TOLERANCE
        is_missed |= misses
        print(
            f"{alone['gradient_bytes'] / 1e6:.1f} MB at {1000 * gb_s:g} MB/s: "
            f"{alone['step_ms']:.0f} ms alone, {true_ms:.0f} with two ranks; plan {plan_ms:.0f} "
            f"({errors[0]:+.1%}), predict {guess.step_ms:.0f} ({errors[1]:+.1%})"
            f"{' MISSED' * misses}",
            flush=True,
        )
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
