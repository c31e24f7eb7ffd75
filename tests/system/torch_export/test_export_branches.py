"""Modules whose branches and sizes depend on the contents of tensors."""
