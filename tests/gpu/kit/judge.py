"""Makes all of a check's comparisons, so that the first one to fail does not hide the others."""

from comparisons import DRIFT, SPACING, TOLERANCE, distance
from recovery import timeless


def in_precision(precision):
    """Returns a precision's settings, with a loss scale at which no step is skipped."""
    return {"train.precision": precision, "train.loss_scale.initial_scale": 128}


class Judge:
    def __init__(self, properties):
        self._properties = properties
        self.faults = []

    def note(self, figure):
        """Puts a line, or a program's table, into the report."""
        self._properties.append(("figure", figure))

    def expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def close(self, what, got, want, tolerance=TOLERANCE):
        """Compares numbers, lists of them, or dictionaries of arrays, by `distance`."""
        if isinstance(want, dict):
            self.expect(sorted(got) == sorted(want), f"{what}: {sorted(got)} for {sorted(want)}")
            offs = {name: distance(got[name], want[name]) for name in want if name in got}
            off = max(offs.values(), default=0)
            details = ", ".join(f"{name} by {d:.1e}" for name, d in offs.items() if d > tolerance)
        else:
            off, details = distance(got, want), f"\n   got {got}\n  want {want}"
        self.note(f"{what}: off by {off:.1e}, of {tolerance:.1e} allowed")
        self.expect(off <= tolerance, f"{what}: off by more than {tolerance:.1e}: {details}")

    def same_training(self, got, want, precision="float32"):
        """Compares a job with a training in float32."""
        if precision == "float32":
            self.close("losses", got.losses, want.losses)
            self.close("evaluation", got.evaluation, want.evaluation)
            self.close("weights", got.weights, want.weights)
            return
        skipped = [step["step"] for step in got.steps if step.get("skipped")]
        self.expect(not skipped, f"the steps {skipped} have overflowed")
        self.close("first loss", got.losses[0], want.losses[0], SPACING[precision])
        self.close("losses", got.losses, want.losses, DRIFT[precision])
        self.close("evaluation", got.evaluation["loss"], want.evaluation["loss"], DRIFT[precision])
        is_rounded = distance(got.losses, want.losses) > 5e-6
        self.expect(is_rounded, "the losses are those of float32, so nothing ran in 16 bits")

    def same_bits(self, got, want):
        """Compares two runs, and says where they first differ."""
        lines, wanted = timeless(got.records), timeless(want.records)
        self.expect(
            len(lines) == len(wanted), f"the runs have {len(lines)} and {len(wanted)} lines"
        )
        if parting := next(((a, b) for a, b in zip(lines, wanted, strict=False) if a != b), None):
            self.faults.append(f"the runs' bits differ, first in {parting[0]} and {parting[1]}")
        if got.model_path.read_bytes() != want.model_path.read_bytes():
            differing = [
                f"{name} by {distance(got.weights[name], weights):.1e}"
                for name, weights in want.weights.items()
                if got.weights[name].tobytes() != weights.tobytes()
            ]
            self.faults.append(f"the bits of the runs' models differ: {', '.join(differing)}")
