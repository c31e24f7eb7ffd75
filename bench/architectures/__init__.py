"""Trains every architecture of transformers at a tiny size, in gradmesh and in eager PyTorch.

`python -m bench.architectures` runs the sweep, and docs/pytorch.md has its result. The modules:

    cases: Lists the pairs of a task and a model type, and names the verdicts.
    tiny_config, extra_settings: Shrink a default config, by rules and by a table of exceptions.
    tiny_model: Builds the model and its rows.
    training: Trains in either system, and measures the distance between two results.
    trial: Gives one case its verdict.
    processes: Runs each trial in a forked process, within limits.
"""
