"""Predict a job's speed on GPUs that it has not run on, and recommend how many to use.

`job` reduces an observed phase to one GPU's work at any batch size, `model` adds what several GPUs
on some `links` lose, and `planner` and `advice` make a plan of that. Nothing here imports torch.
"""
