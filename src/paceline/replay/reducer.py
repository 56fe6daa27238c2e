"""What a replay has to know of a DDP around the call, which reduces its gradients in buckets."""

from typing import NamedTuple

from paceline.replay.refusal import Refusal

UNSETTLED = Refusal("waits for a backward pass through DDP, which orders its buckets by the first")


class Reducer(NamedTuple):
    bucket_bytes: int
    is_settled: bool  # or else the order of this call's gradients may decide its buckets


current: Reducer | None = None


def bucket_bytes() -> int | None:
    return None if current is None else current.bucket_bytes


def is_unsettled() -> bool:
    return current is not None and not current.is_settled
