"""Compares the time of a training step in gradmesh and in its peers."""
