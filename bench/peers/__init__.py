"""The benchmark's workloads in the systems that gradmesh is compared with.

`bench.setups` starts `python -m bench.peers` in the peers' own environment, bench/environment.yml.

    case: The job, data and initial weights that every peer starts from.
    modules, in_pytorch: The models and training steps in stock PyTorch, alone or under DDP.
    by_hand: Hand-written embedding updates in PyTorch, and FBGEMM.
    exported: The PyTorch modules of `bench.steps`, also without padding and with FBGEMM.
in_keras: The models in Keras on TensorFlow.
"""
