"""Estimates weak scaling on 8 to 512 GPUs from the planner's cost model. No GPU is used."""

import json
import math
import subprocess
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.compare import milliseconds
from bench.machine import Machine, measure_machine
from bench.setups import CORES, GRADMESH, cache_in, own_setup, write_problem
from bench.workload import Size
from bench.workloads import WORKLOADS

GPUS = (8, 64, 512)
GPUS_IN_A_HOST = 8
# The model is an A100 in float32, with NVLink in a host and 200 Gbit/s for each GPU between hosts.
GPU = Machine(bytes_per_second=2.0e12, flops_per_second=19.5e12)
INTRA_HOST_BYTES_PER_SECOND = 300e9
INTER_HOST_BYTES_PER_SECOND = 25e9
# These two are assumptions: the host's time to launch a step, and the latency that each doubling of
# the GPUs adds to a step's collectives.
LEAST_MILLISECONDS = 0.5
MILLISECONDS_PER_DOUBLING = 0.1
# Each workload has a pattern that matches its embedding tables, which are sharded by rows.
TABLES = {"recommender": ".*/embeddings", "seq2seq": None, "finetune": ".*word_embeddings.*"}


def planned_bytes(folder: Path, gpus: int, batch_size: int, tables: str | None) -> int:
    """Returns the bytes that the planner expects a rank to send in a step."""
    layout = {"map": [{"match": tables, "dims": ["data", "unsharded"]}] if tables else []}
    options = [
        f"--set=layout={json.dumps(layout)}",
        f"--mesh=data={gpus}",
        f"--set=train.batch_size={gpus * batch_size}",
        "--set=resources.device=cuda",
        "--set=resources.device_memory=80GB",
    ]
    command = [GRADMESH, "check", folder / "job.json", "--json", *options]
    job = json.loads(subprocess.check_output(command, env=cache_in(folder)))
    return int(job["estimate"]["bytes_sent_per_step"])


def main() -> None:
    machine = measure_machine()
    for name, tables in TABLES.items():
        workload = WORKLOADS[name]
        with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
            folder = Path(directory)
            problem = write_problem(workload, Size(max(GPUS)), folder)
            run = own_setup(folder, 1, CORES, f"--set=train.steps={workload.steps}").run()
            # A GPU is assumed to reach the same fraction of its roofline as this machine does.
            share = machine.roofline_milliseconds(problem) / median(milliseconds([run]))
            compute = max(LEAST_MILLISECONDS, GPU.roofline_milliseconds(problem) / share)
            print(
                f"{name}: an estimated {compute:.3f} ms of compute, at {share:.0%} of the roofline"
            )
            for gpus in GPUS:
                sent = planned_bytes(folder, gpus, problem.job["train"]["batch_size"], tables)
                link = (
                    INTRA_HOST_BYTES_PER_SECOND
                    if gpus <= GPUS_IN_A_HOST
                    else INTER_HOST_BYTES_PER_SECOND
                )
                exchange = 1000 * sent / link + MILLISECONDS_PER_DOUBLING * math.log2(gpus)
                print(
                    f"  {gpus} GPUs: {sent / 1e6:.1f} MB in {exchange:.3f} ms; with no overlap, "
                    f"an estimated {gpus * compute / (compute + exchange):.1f} times the "
                    "throughput of one GPU"
                )


if __name__ == "__main__":
    main()
