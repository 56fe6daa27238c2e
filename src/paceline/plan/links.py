"""What joins GPUs and machines: a named kind, a given speed, or what a machine was seen to have."""

import dataclasses
import itertools
import numbers
import re
from dataclasses import dataclass

from paceline.hardware.record import Machine
from paceline.plan.constants import FITTED, Constants
from paceline.plan.errors import PlanError

# GB/s of a large all-reduce, as nccl-tests counts them. docs/scaling.md has each one's source.
_PCIE = {3: 10.0, 4: 24.6, 5: 40.0}
_NVLINK = {1: 60.0, 2: 120.0, 3: 235.0, 4: 473.0, 5: 838.0}
_PCIE_OF_A_BOARD = {1: 3, 2: 3, 3: 4, 4: 5, 5: 5}  # by NVLink's generation
_PCIE3_HOST_GB_S, _PCIE5_HOST_GB_S = 4.0, 31.0
_ONE_NVLINK_GB_S = _NVLINK[3] / 12
_TCP_SHARE, _MOST_TCP_GB_S, _IB_SHARE = 0.9, 5.0, 0.95  # shares of the line's rate
_HOP_MS, _IB_HOP_MS, _TCP_HOP_MS = 0.003, 0.005, 0.03
_DOUBT, _HOST_DOUBT, _KNOWN_DOUBT = 1.2, 1.8, 1.1
_LARGE_MESSAGE, _SMALL_MESSAGE = 2**23, 2**16
_SLOWEST_GB_S, _FASTEST_GB_S = 1e-6, 1e6
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
VALID = (
    "nvlink1 to nvlink5, pcie3 to pcie5, tcpN or ibN for N Gb/s (such as tcp25 or ib400), each "
    "with or without -nop2p, or a speed in GB/s (such as 12.5)"
)


@dataclass(frozen=True)
class Link:
    name: str
    gb_s: float  # of an all-reduce
    one_way_gb_s: float  # of a copy, which loses less than that without peer access
    hop_ms: float = _HOP_MS  # from one rank to the next
    doubt: float = _DOUBT  # the factor by which its speed may be off
    origin: str = "given"


def parse(kind: object, what: str = "link", constants: Constants = FITTED) -> Link:
    """`what` names the argument in an error."""
    text = str(kind).strip().lower()[:80] if isinstance(kind, str | numbers.Real) else ""
    link = None
    if speed := re.fullmatch(rf"({_NUMBER}(?:e[-+]?\d+)?) ?(?:gb/s)?", text):
        gb_s = float(speed[1])
        link = Link(f"{gb_s:g} GB/s", gb_s, gb_s, doubt=_KNOWN_DOUBT)
    elif named := re.fullmatch(rf"(pcie|nvlink|tcp|ib){_NUMBER}(-nop2p)?", text):
        link = _named(text, named[1], float(named[2]), bool(named[3]), constants)
    if link is None or not _SLOWEST_GB_S <= link.gb_s <= _FASTEST_GB_S:
        raise PlanError(f"unknown {what} {kind!r:.80}; valid are {VALID}")
    return link


def _named(
    name: str, family: str, number: float, through_host: bool, constants: Constants
) -> Link | None:
    if family == "tcp":  # which always goes through the host, whose processor limits it
        gb_s = min(_TCP_SHARE * number / 8, _MOST_TCP_GB_S)
        return Link(name, gb_s, gb_s, _TCP_HOP_MS)
    if family == "ib":
        gb_s = min(_IB_SHARE * number / 8, _PCIE[3] if through_host else float("inf"))
        return Link(name, gb_s, gb_s, _IB_HOP_MS, _HOST_DOUBT if through_host else _DOUBT)
    speeds, generation = _PCIE if family == "pcie" else _NVLINK, int(number)
    if number not in speeds:
        return None
    if not through_host:
        return Link(name, speeds[generation], speeds[generation])
    pcie = generation if family == "pcie" else _PCIE_OF_A_BOARD[generation]
    share = 1.0 if family == "pcie" else constants.board_share
    gb_s = {3: _PCIE3_HOST_GB_S, 4: constants.pcie4_host_gb_s, 5: _PCIE5_HOST_GB_S}[pcie]
    doubt = _DOUBT if name == "pcie3-nop2p" else _HOST_DOUBT
    return Link(name, share * gb_s, share * _PCIE[pcie], doubt=doubt)


def inside(machine: Machine | None) -> Link:
    """The best guess at what joins this machine's GPUs, or would join more of them."""
    machine = machine or Machine("")
    wired = _wired(machine)
    reduced = machine.all_reduce
    timings = reduced.timings if reduced and not (reduced.wrong or reduced.hung) else []
    gb_s = max((each.bus_gb_s for each in timings if each.bytes >= _LARGE_MESSAGE), default=0.0)
    if reduced is None or not _SLOWEST_GB_S <= gb_s <= _FASTEST_GB_S:
        return wired
    hops = 2 * max(1, len(reduced.gpus or machine.cards) - 1)
    small = [each.microseconds / 1000 / hops for each in timings if each.bytes <= _SMALL_MESSAGE]
    hop_ms = max(0.0, min(small, default=_HOP_MS))
    one_way_gb_s = max(gb_s, wired.one_way_gb_s) if wired.name.endswith("-nop2p") else gb_s
    return Link(f"{gb_s:.3g} GB/s", gb_s, one_way_gb_s, hop_ms, _KNOWN_DOUBT, "measured")


def between(machine: Machine | None) -> Link:
    """The machine's network."""
    adapters = machine.adapters if machine else []
    gbit_s = sum(each.gbit_s or 0 for each in adapters if each.active)
    if 1 <= gbit_s <= _FASTEST_GB_S:
        return dataclasses.replace(parse(f"ib{gbit_s:.0f}"), origin="from the machine's adapters")
    return dataclasses.replace(parse("tcp25"), origin="assumed")


def _wired(machine: Machine) -> Link:
    pairs = list(itertools.combinations([card.label for card in machine.cards], 2))
    ways = [machine.wiring.get(a, {}).get(b, "") for a, b in pairs]
    widths = [int(found[1]) for way in ways if (found := re.fullmatch(r"NV([1-9]\d?)", way))]
    active = max((card.nvlinks or 0 for card in machine.cards), default=0)
    # Bridges join cards only in twos, and then a ring over all of them crosses PCIe.
    if len(widths) >= len(machine.cards) - 1 and (widths or active > 0):
        is_switched = len(widths) == len(pairs)
        count = (
            min(widths, default=active) if is_switched else 2 * sum(widths) // len(machine.cards)
        )
        gb_s = _ONE_NVLINK_GB_S * count
        return Link(f"{count} NVLinks", gb_s, gb_s, origin="from the machine's wiring")
    slots = [slot for card in machine.cards if (slot := card.slot or card.ability) and slot.width]
    slowest = min(slots, key=lambda slot: slot.gb_s, default=None)
    access = {machine.peer_access.get(a, {}).get(b, "U") for a, b in pairs}  # U is unknown
    generation = min(max(slowest.generation, 3), 5) if slowest else 4
    link = parse(f"pcie{generation}" + "-nop2p" * bool(access - {"OK", "U"}))
    if slowest is None:
        return dataclasses.replace(link, doubt=_HOST_DOUBT, origin="assumed")
    most_gb_s = 0.8 * slowest.gb_s  # a narrow or an old slot
    return Link(
        link.name + f" at {slowest}" * (most_gb_s < link.one_way_gb_s),
        min(link.gb_s, most_gb_s),
        min(link.one_way_gb_s, most_gb_s),
        doubt=link.doubt if pairs else _HOST_DOUBT,
        origin="from the machine's slots",
    )
