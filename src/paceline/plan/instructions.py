"""Put a recommendation into words: why, what to change in the script, and how to start it."""

import math
import os
import re
import shlex
from collections.abc import Iterator

from paceline.diagnose.views import spell
from paceline.plan.job import Job
from paceline.plan.model import Bottleneck
from paceline.plan.record import Row

LIMITS: dict[Bottleneck, str] = {
    "gpu": "the GPU's own work",
    "host": "Python launching kernels",
    "cpu": "the processor's own work",
    "loader": "the loader",
    "link": "the link between GPUs",
    "network": "the network",
    "latency": "many small collectives",
    "bookkeeping": "DDP's work on each gradient",
    "stragglers": "waiting for the slowest rank",
    "replication": "the host's work on each replica",
    "gil": "replicas sharing the GIL",
}
# Goyal et al. (2017) for the first; Malladi et al. (2022) and You et al. (2019) for the second.
_LINEAR = re.compile(r"sgd|lars", re.IGNORECASE)
_SQUARE_ROOT = re.compile(r"adam|rmsprop|adagrad|adafactor|lamb", re.IGNORECASE)
_VALUED_OPTIONS = ("--report", "--skip", "--replay", "--replicas")  # of `paceline run`


def uses_data_parallel(job: Job) -> bool:
    facts = job.view.rank.facts
    return facts.replicas > 1 or "DataParallel" in facts.models


def uses_ddp(job: Job) -> bool:
    return job.view.rank.facts.ddp_at is not None


def reason(chosen: Row, beyond: Row | None, unchanged: Row) -> str:
    """`beyond` has more GPUs, and `unchanged` is one at the script's batch."""
    sentences = []
    if chosen.gpus > 1:
        sentences.append(f"Each GPU does {chosen.efficiency:.0%} of what it could do alone.")
        is_split = chosen.strategy != "ddp" and chosen.nodes == 1
        sentences.append(f"The GPUs {'split' if is_split else 'multiply'} the script's batch.")
    if beyond is not None:
        sentences.append(
            f"{beyond.gpus:,} GPUs would reach {beyond.samples_per_s:,.0f} samples a second at a "
            f"total batch of {beyond.total_batch:,}, each doing {beyond.efficiency:.0%} of what "
            f"one can; the limit is {LIMITS[beyond.bottleneck]}."
        )
    elif chosen.gpus == 1:
        sentences.append("No other count in `--gpus` suits this batch, card and data set.")
    if chosen.total_batch > unchanged.total_batch:
        paced = " under `paceline run`" * (unchanged.strategy == "paceline")
        sentences.append(
            f"At a batch of {unchanged.total_batch:,}, one GPU reaches "
            f"{unchanged.samples_per_s:,.0f}{paced}."
        )
    return " ".join(sentences)


def learning_rate(job: Job, chosen: Row) -> str:
    if not job.trains:
        return "Nothing is trained in this phase."
    factor, rules = chosen.total_batch / job.total_batch, []
    for name, rate in (job.view.rank.facts.optimizers or {"the optimizer": None}).items():
        if _LINEAR.search(name):
            rule, by = "with the total batch (after a warm-up)", factor
        elif _SQUARE_ROOT.search(name):
            rule, by = "with the square root of the total batch", math.sqrt(factor)
        else:
            rules.append(f"No rule is known for {name}: tune the rate again if the batch changes.")
            continue
        values = f", from {rate:.3g} to {rate * by:.3g}" if rate else ""
        change = "so it stays" if factor == 1 else f"so multiply it by {by:.3g}{values}"
        rules.append(f"For {name} it goes {rule}, {change}.")
    return " ".join(rules)


def changes(job: Job, chosen: Row) -> Iterator[str]:
    has_ranks = _has_ranks(job, chosen)
    if has_ranks and not uses_ddp(job):
        if job.trains:
            yield "Wrap the model in `DistributedDataParallel`."
        sampler = ", as a `DistributedSampler` does" * (job.loader is not None)
        yield f"Give each rank its own GPU and its own share of the data{sampler}."
    elif chosen.gpus > 1 and not has_ranks and not uses_data_parallel(job):
        yield "Wrap the model in `nn.DataParallel`."
    if now := job.view.phase.batch:
        wanted = chosen.batch_per_gpu if has_ranks else chosen.total_batch
        if wanted != now:
            parts = f", as {job.micro_batches} of {wanted // job.micro_batches:,}"
            yield f"Make the batch {wanted:,}{parts * (job.micro_batches > 1)} (it is {now:,} now)."
    if job.loader is not None and chosen.workers != job.loader.workers:
        where = f" at {spell(job.loader.made_at)}" if job.loader.made_at else ""
        yield f"Set `num_workers={chosen.workers}`{where} (it is {job.loader.workers} now)."


def warnings(job: Job, chosen: Row) -> Iterator[str]:
    if chosen.batch_per_gpu < job.batch and chosen.gpus == 1:
        passes = -(-job.total_batch // chosen.total_batch)
        keep = f" To keep it, accumulate gradients over {passes} passes." * job.trains
        yield f"The script's batch of {job.total_batch:,} does not fit this card.{keep}"
    if not job.trains:
        return
    if chosen.total_batch > job.total_batch:
        yield "A larger batch can cost accuracy, even with the rate scaled: validate it."
    if chosen.gpus > 1 and _has_ranks(job, chosen) and not uses_ddp(job):
        yield "DDP averages each rank's own loss, which changes a summed or a contrastive loss."


def command(job: Job, chosen: Row) -> str:
    script, paced = _script(job.view.run.command), chosen.strategy == "paceline"
    paced |= job.view.rank.facts.replaying
    if _has_ranks(job, chosen):
        where = f"--nnodes {chosen.nodes} --rdzv-backend c10d --rdzv-endpoint FIRST_HOST"
        per_node = -(-chosen.gpus // chosen.nodes)
        launcher = f"torchrun {where if chosen.nodes > 1 else '--standalone'}"
        return f"{launcher} --nproc-per-node {per_node}{' -m paceline run' * paced} {script}"
    devices = f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(chosen.gpus)))} "
    spreads = chosen.gpus > 1 or (uses_data_parallel(job) and job.view.on_gpu)
    return f"{devices * spreads}{'paceline run' if paced else 'python'} {script}"


def _has_ranks(job: Job, chosen: Row) -> bool:
    if chosen.gpus == 1:
        return uses_ddp(job) and any("torchrun" in word for word in job.view.run.command)
    return chosen.strategy == "ddp" or chosen.nodes > 1


def _script(words: list[str]) -> str:
    """The script and its arguments, without whatever launched it."""
    for at, word in enumerate(words):
        is_launcher = words[at + 1 : at + 2] in (["paceline"], ["torch.distributed.run"])
        is_value = at > 0 and words[at - 1] in _VALUED_OPTIONS
        if (word.endswith(".py") and not is_value) or (word == "-m" and not is_launcher):
            return shlex.join(words[at:])
    is_python = len(words) > 1 and os.path.basename(words[0]).startswith("python")
    return shlex.join(words[1:]) if is_python else "SCRIPT"
