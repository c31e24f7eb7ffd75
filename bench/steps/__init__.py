"""PyTorch modules whose training steps are timed in both gradmesh and PyTorch.

`python -m bench` times them on a CPU, and tests/gpu on a GPU.

workloads: Each model with its data and its optimizer.
modules, batches, optimizers: What the PyTorch side is built from, in any environment.
in_pytorch: Times the PyTorch side for tests/gpu.
"""
