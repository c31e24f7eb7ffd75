"""PyTorch modules whose whole training steps the GPU check times in gradmesh and in PyTorch."""
