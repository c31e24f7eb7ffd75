"""The stages, the most telling first. Each check is a test in its stage's test_stage_NAME.py."""

from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parents[4]
# One command takes no longer than this, however many stages it runs.
TOTAL_SECONDS = 20 * 60


@dataclass(frozen=True)
class Stage:
    name: str
    purpose: str
    seconds: int
    # A check that takes longer than this counts as hung, and the stage goes on without it.
    check_seconds: int
    # At most so many checks run side by side.
    concurrency: int

    @property
    def file(self) -> Path:
        return KIT / f"tests/gpu/kit/test_stage_{self.name}.py"


STAGES = {
    stage.name: stage
    for stage in [
        Stage("first", "a whole job, the demo, the doctor and the Python client", 180, 120, 4),
        Stage("kernels", "the CUDA kernels against the CPU's, and NCCL on one rank", 150, 60, 4),
        Stage("cases", "the reference cases, twice with the same bits", 180, 75, 4),
        Stage("layers", "attention, dropout, masks and padding, in each precision", 240, 75, 4),
        Stage("models", "exported models and spatial operators against PyTorch", 300, 120, 4),
        Stage("faults", "bad labels and indices, a kill and a resume", 240, 120, 4),
        # Ranks that share a GPU take turns on it, so each concurrent check slows their exchanges.
        Stage("ranks", "several ranks over NCCL, on one GPU if need be", 420, 120, 2),
        Stage("speed", "kernels and whole steps, timed beside PyTorch", 480, 120, 1),
    ]
}
