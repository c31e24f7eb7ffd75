"""Trains a job's dictionary in Keras 3, as the reference for what gradmesh should compute.

Layers, losses and optimizers are found by their Keras names and given the job's options as they
are, so most new ones need no change here.
"""

import os

os.environ["KERAS_BACKEND"] = "torch"

from .checks import ROWS, SPLIT, assert_layers_train_like_keras, assert_trains_like_keras
from .lazy import fit_table
from .training import Reference

__all__ = [
    "ROWS",
    "SPLIT",
    "Reference",
    "assert_layers_train_like_keras",
    "assert_trains_like_keras",
    "fit_table",
]
