"""Causes that lie in the machine, in the transport, or in where memory was put.

Only cards that the job computed on count. Three causes can lengthen the same exchange, so each
takes its part of what the one before leaves: sockets, then peer access, then a narrow link.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from paceline.diagnose.verdict import Finding
from paceline.hardware import faults
from paceline.hardware.faults import Fault
from paceline.hardware.record import Card, Machine
from paceline.observe.record import Device, Rank, Run, Site

# Assumed. In published all-reduces, TCP reaches 40% of InfiniBand's speed at the same line rate.
_SAVED_WITHOUT_SOCKETS = 0.6
_USABLE = 0.8  # of a PCIe link's rate, after packet headers
_CONTEXT_BYTES = 100 * 2**20  # less than any context; mapping a peer's memory shows as about none


@dataclass(frozen=True)
class Load:
    """What one step of a phase asks of the machine, in milliseconds."""

    step_ms: float
    exchange_ms: float = 0.0  # exposed communication, on the last rank to arrive
    upload_ms: float = 0.0  # copies from the host
    gpu_ms: dict[int, float] = field(default_factory=dict)  # busy, by rank
    late_ms: dict[int, float] = field(default_factory=dict)  # the others' wait for each rank


def socket_fallback(run: Run, load: Load) -> Finding | None:
    if not (found := _gloo(run) or _sockets(run)):
        return None
    rank, evidence, remedy = found
    ms = _SAVED_WITHOUT_SOCKETS * load.exchange_ms
    title = "gradients sent through sockets"
    return Finding("socket-fallback", title, ms, evidence, remedy, rank=rank.rank).at(_site(rank))


def no_peer_access(run: Run, load: Load) -> Finding | None:
    for machine in run.machines:
        users = _users(run, machine)
        ranks = [rank for rank, _ in users]
        if not any(rank.facts.replicas > 1 or rank.world > 1 for rank in ranks) or _gloo(run):
            continue
        # NCCL numbers a DataParallel's devices as it does a group's processes.
        by_rank = {
            at if rank.world == 1 else rank.rank: card for at, (rank, card) in enumerate(users)
        }
        through_host = faults.shared_memory(machine, by_rank)
        environment = ranks[0].facts.environment
        if fault := faults.no_peer_access(machine, _cards(users), environment, through_host):
            ms = fault.share * _exchange_between_cards(run, load)
            return _finding(run, fault, ms, ranks[0]).at(_site(ranks[0]))
    return None


def narrow_link(run: Run, load: Load) -> Finding | None:
    exchange_ms = _exchange_between_cards(run, load) - _ms(no_peer_access(run, load))
    found = []
    for machine in run.machines:
        users = _users(run, machine)
        fault = faults.narrow_link(machine, _cards(users))
        if fault is None or (card := fault.card) is None:
            continue
        rank = next(rank for rank, used in users if used is card)
        ms = load.upload_ms * _share_on_the_wire(rank, machine, card)
        ms += 0 if _exchanges_by_nvlink(run, machine, card, _cards(users)) else exchange_ms
        if ms > 0:  # a narrow link that carries nothing proves nothing
            found.append(_finding(run, fault, fault.share * ms, rank))
    return max(found, key=_ms, default=None)


def throttled(run: Run, load: Load) -> Finding | None:
    found = []
    for machine in run.machines:
        users = _users(run, machine)
        for fault in faults.throttled(_cards(users)):
            rank = next(rank for rank, card in users if card is fault.card)
            # A GPU that waits for the host for part of the step has that much time to spare.
            busy = min(load.gpu_ms.get(rank.rank, 0.0), load.step_ms)
            found.append(
                _finding(run, fault, fault.share * busy * busy / (load.step_ms or 1), rank)
            )
    return max(found, key=_ms, default=None)


def mixed_gpus(run: Run, load: Load) -> Finding | None:
    used = [(rank, device) for rank in run.ranks for device in rank.devices if device.computes]
    fault = faults.mixed_gpus(list({d.uuid: _kind(d) for _, d in used}.values()))
    if fault is None:
        return None
    # SM counts do not compare across architectures, so the measured GPU times come first.
    rank, weak = max(used, key=lambda u: (load.gpu_ms.get(u[0].rank, 0.0), -u[1].multiprocessors))
    others = [(other, device) for other, device in used if _kind(device) != _kind(weak)]
    fewer = max(0.0, 1 - weak.multiprocessors / max(1, *(d.multiprocessors for _, d in others)))
    busy, late = load.gpu_ms.get(rank.rank), load.late_ms.get(rank.rank, 0.0)
    times = [load.gpu_ms[o.rank] for o, _ in others if o is not rank and o.rank in load.gpu_ms]
    if len(run.ranks) == 1:  # replicas in one process: the busiest is the weakest
        ms = fewer * (busy or 0.0)
    elif busy is not None and times:
        ms = min(late, busy - max(times))
    else:
        ms = min(late, fewer * load.step_ms)
    finding = _finding(run, fault, ms, rank).at(_site(rank))
    if late and len(run.ranks) > 1:
        finding.evidence += f" The others wait {late:.1f} ms a step for the {weak.name}."
    return finding


def stray_context(run: Run, load: Load) -> Finding | None:
    if not (strays := list(_strays(run))):
        return None
    rank, device, size = strays[0]
    count = len({each.rank for each, _, _ in strays})
    held = f"{size / 2**20:,.0f} MiB" if size else "a CUDA context"
    evidence = f"Rank {rank.rank} holds {held} on cuda:{device.index}, where another rank computes."
    evidence += f" In all, {count} ranks do so." if count > 1 else ""
    remedy = (
        "Call torch.cuda.set_device(local_rank) before any other use of CUDA, pass map_location "
        "to torch.load, and do not name cuda:0."
    )
    title = "memory held on another rank's GPU"
    finding = Finding("stray-context", title, 0.0, evidence, remedy, only_time=False)
    finding.rank = rank.rank
    return finding.at(_site(rank))


def memory_imbalance(run: Run, load: Load) -> Finding | None:
    for rank in run.ranks:
        devices = sorted((d for d in rank.devices if d.computes), key=lambda d: d.peak_bytes)
        if rank.facts.replicas < 2 or len(devices) < 2:
            continue
        *others, top = devices
        usual = statistics.median(device.peak_bytes for device in others)
        # The first card always holds somewhat more. It matters once that caps the batch.
        if top.peak_bytes < 1.5 * usual or top.peak_bytes - usual < 0.2 * top.total_bytes:
            continue
        evidence = (
            f"cuda:{top.index} peaked at {top.peak_bytes / 2**30:.1f} of its "
            f"{top.total_bytes / 2**30:.0f} GiB, against {usual / 2**30:.1f} GiB on the others. "
            "DataParallel gathers the outputs there, beside the loss and the optimizer's state."
        )
        remedy = "Compute the loss inside the wrapped module, or use DistributedDataParallel."
        title = "one GPU fills before the others"
        finding = Finding("memory-imbalance", title, 0.0, evidence, remedy, only_time=False)
        finding.rank = rank.rank
        return finding.at(rank.facts.replicated_at)
    return None


CAUSES = (
    socket_fallback,
    no_peer_access,
    narrow_link,
    throttled,
    mixed_gpus,
    stray_context,
    memory_imbalance,
)


def _ms(finding: Finding | None) -> float:
    return finding.ms_per_step if finding else 0.0


def _site(rank: Rank) -> Site | None:
    return rank.facts.ddp_at or rank.facts.replicated_at


def _kind(device: Device) -> str:
    return (
        f"{device.name} with {device.multiprocessors} SMs and {device.total_bytes / 2**30:.0f} GiB"
    )


def _finding(run: Run, fault: Fault, ms: float, rank: Rank) -> Finding:
    several = len({each.host for each in run.ranks}) > 1 and fault.id != "mixed-gpus"
    evidence = f"On {rank.host}: {fault.evidence}" if several else fault.evidence
    return Finding(fault.id, fault.title, ms, evidence, fault.remedy, rank=rank.rank)


def _users(run: Run, machine: Machine) -> list[tuple[Rank, Card]]:
    """By UUID, since CUDA and NVML may number the cards differently."""
    cards = {card.uuid: card for card in machine.cards if card.uuid}
    return [
        (rank, cards[device.uuid])
        for rank in run.ranks
        for device in rank.devices
        if device.computes and device.uuid in cards
    ]


def _cards(users: list[tuple[Rank, Card]]) -> list[Card]:
    return list({card.index: card for _, card in users}.values())


def _gloo(run: Run) -> tuple[Rank, str, str] | None:
    for rank in run.ranks:
        if rank.facts.backend == "gloo" and rank.world > 1 and rank.on_gpu:
            evidence = "Gloo carries the GPUs' gradients, through host memory and TCP."
            return rank, evidence, 'Call init_process_group("nccl"), with one GPU for each rank.'
    return None


def _sockets(run: Run) -> tuple[Rank, str, str] | None:
    for machine in run.machines:
        here = {rank.rank: rank for rank in run.ranks if rank.host == machine.host}
        sockets = [route for route in machine.routes if route.via == "NET/Socket"]
        if not sockets or not here:
            continue
        first = next(iter(here.values()))
        # Logs number ranks within each group, so two groups may both have a 0 and a 1.
        direct = {(r.sender, r.receiver) for r in machine.routes if not r.via.startswith("NET")}
        for a, b in sorted({(route.sender, route.receiver) for route in sockets} - direct):
            if first.world == 1 or (a in here and b in here):
                evidence = f"NCCL connected ranks {a} and {b} via NET/Socket, on one machine."
                remedy = (
                    "Let the ranks share /dev/shm (in Docker, --ipc=host), and unset "
                    "NCCL_SHM_DISABLE, NCCL_P2P_DISABLE and NCCL_HOSTID."
                )
                return here.get(a, first), evidence, remedy
        if machine.adapters:
            adapter = max(machine.adapters, key=lambda each: each.active)
            evidence = (
                f"NCCL's channels go via NET/Socket, though {machine.host} has {adapter.name}."
            )
            if first.facts.environment.get("NCCL_IB_DISABLE") == "1":
                return first, evidence, "Unset NCCL_IB_DISABLE."
            if not adapter.active:
                return first, evidence, f"Have {adapter.name} connected: its ports are down."
            remedy = (
                "Install the verbs libraries (rdma-core), expose /dev/infiniband to the container, "
                "and check NCCL_IB_HCA, NCCL_NET and NCCL_SOCKET_IFNAME."
            )
            return first, evidence, remedy
    return None


def _exchange_between_cards(run: Run, load: Load) -> float:
    """The part of the exchange that links inside a machine can be blamed for."""
    if fallback := socket_fallback(run, load):
        return load.exchange_ms - fallback.ms_per_step
    spans = len({rank.host for rank in run.ranks}) > 1 or any(
        route.via.startswith("NET") for machine in run.machines for route in machine.routes
    )
    # An ordinary network is slower than anything inside a machine.
    return 0.0 if spans and not any(m.adapters for m in run.machines) else load.exchange_ms


def _exchanges_by_nvlink(run: Run, machine: Machine, card: Card, used: list[Card]) -> bool:
    wiring = machine.wiring.get(card.label, {})
    others = [other for other in used if other is not card]
    leaves = any(not route.via.startswith("P2P") for route in machine.routes)
    linked = any(wiring.get(other.label, "").startswith("NV") for other in others)
    return linked and not leaves and not _gloo(run)


def _share_on_the_wire(rank: Rank, machine: Machine, card: Card) -> float:
    """Small or pageable copies are slow on any link, and a wider one helps them less."""
    stretches = [s for phase in rank.phases if phase.window for s in phase.window.stretches]
    ms, link = sum(s.upload_ms for s in stretches), faults.narrowest(machine, card)
    if not ms or link is None:
        return 1.0
    return min(1.0, sum(s.upload_bytes for s in stretches) / ms / 1e6 / (_USABLE * link[0].gb_s))


def _strays(run: Run) -> Iterator[tuple[Rank, Device, int]]:
    """A rank, the device of another on which it has a context, and that context's size if known."""
    owned = {d.uuid: d for rank in run.ranks for d in rank.devices if d.computes}
    held = {card.uuid: card.processes for machine in run.machines for card in machine.cards}
    hosts = {d.uuid: rank.host for rank in run.ranks for d in rank.devices}
    for rank in run.ranks:
        own = {device.uuid for device in rank.devices if device.computes}
        idle = {device.uuid for device in rank.devices} - own
        # In a container NVML may give the host's PIDs. Then no rank is listed on its own card.
        is_listed = bool(own) and all(rank.pid in held.get(uuid, {}) for uuid in own)
        for uuid, device in owned.items():
            if uuid in own or hosts[uuid] != rank.host:
                continue
            size = held.get(uuid, {}).get(rank.pid, 0) if is_listed else 0
            if uuid in idle or size >= _CONTEXT_BYTES:
                yield rank, device, size
