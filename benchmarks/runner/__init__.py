"""Runs the workload scripts in subprocesses, and judges what they measured."""
