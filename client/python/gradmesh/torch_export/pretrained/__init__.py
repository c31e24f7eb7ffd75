"""Matches a pretrained checkpoint to a module's variables. `weights` drives the other files."""
