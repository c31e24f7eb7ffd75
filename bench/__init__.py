"""gradmesh's benchmarks. docs/performance.md has their commands and their results.

`python -m bench` compares the time of a training step with that of peers: PyTorch, DDP, Keras and
FBGEMM. It is made of:

    workload, workloads/: The models and their synthetic data, as gradmesh jobs.
    peers/: The same models in the other systems.
    setups: Runs one workload in one system, with some number of ranks and threads.
    agreement: Checks that all systems compute the same losses.
    compare, machine, chart: Interleave the runs, measure the roofline, and report.

These modules are benchmarks of their own, which `python -m bench.NAME` runs:

    scaling, projection: Scaling with ranks and hosts, measured on CPUs and estimated for GPUs.
    memory, finetune_memory: Peak memory, against the planner's estimate and against DDP.
    precision: Mixed precision against float32.
    checkpoint, recovery: The time lost to a checkpoint, and to a failure.
    prepare: Reading a CSV file, against pandas.
    builds: The wheel against this checkout's build.
    cluster: The coordinator under load.
    architectures: Which of transformers' architectures train as in PyTorch.

encoders and hosts are helpers for those. steps/ has the workloads that tests/gpu times, and gpu/
times single CUDA kernels.
"""
