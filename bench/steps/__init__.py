"""PyTorch models whose training steps tests/gpu times in both gradmesh and eager PyTorch.

`workloads` defines each model with its data, `modules` has the models that are not from
Transformers, and `in_pytorch` times the PyTorch side.
"""
