"""Replay in the ranks of a `torch.distributed` job.

Each rank decides by itself what to replay. That is safe because a replay makes the collectives that
the code as written would, in the same order.
"""
