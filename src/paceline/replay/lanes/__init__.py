"""Run a tape's independent kernels side by side. Each *lane* is a stream during capture."""
