"""Compares the peak memory of a rank with that of PyTorch's DDP, for XLM-RoBERTa base."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import distributed

import gradmesh
from bench.encoders import encoder, encoder_job, synthetic_rows

MODEL = "XLM-RoBERTa base"
RANKS = 2
STEPS = 3
BATCH_SIZE = 16
LENGTH = 64
# The job's memory limit is this fraction of DDP's peak. It excludes a rank's idle memory.
LIMIT_SHARE = 0.5
GB = 1e9


def peak_of_ddp_rank(rank: int, rows: dict[str, Any], rendezvous: Path) -> int:
    """Trains as one DDP rank, with the settings that use least memory. Returns its peak bytes."""
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    model = torch.nn.parallel.DistributedDataParallel(encoder(MODEL), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for step in range(STEPS):
        own = slice(step * BATCH_SIZE + rank, (step + 1) * BATCH_SIZE, RANKS)
        model(**{name: torch.tensor(column[own]) for name, column in rows.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()
    # VmHWM is used because getrusage would include the parent process's peak.
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def main() -> None:
    rows = synthetic_rows(MODEL, STEPS * BATCH_SIZE, LENGTH)
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
            rendezvous = Path(directory, "rendezvous")
            peaks = [pool.submit(peak_of_ddp_rank, rank, rows, rendezvous) for rank in range(RANKS)]
            theirs = min(peak.result() for peak in peaks)
        print(f"DDP: {theirs / GB:.2f} GB for the smaller rank", flush=True)

        job = encoder_job(encoder(MODEL), rows, BATCH_SIZE).replace(
            resources={"host_memory": int(LIMIT_SHARE * theirs)},
            checkpoint={"every_steps": STEPS - 1, "keep": 1},
        )
        result = gradmesh.run(job, ranks=RANKS, out=Path(directory, "out"), progress=False)
        status = result.status.details
        for rank, estimate in zip(status.ranks, status.estimate.ranks, strict=True):
            peak = rank.peak_memory_bytes
            print(
                f"gradmesh rank {rank.rank}: {peak / GB:.2f} GB, {peak / theirs:.0%} of DDP's; "
                f"{(peak - rank.idle_memory_bytes) / GB:.2f} GB above idle, "
                f"estimated as {estimate.total / GB:.2f} GB"
            )


if __name__ == "__main__":
    main()
