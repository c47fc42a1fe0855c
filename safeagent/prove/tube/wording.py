"""What a proof by tubes promises, in plain sentences."""

from safeagent.certificate.tube import NO_START, LedToTable, Returning, TubeProof
from safeagent.check.rules.horizon_policy import policy_of
from safeagent.check.tube.loop import period_of
from safeagent.model.core import Core


def promises(core: Core, proof: TubeProof) -> list[str]:
    period = period_of(core) * (proof.stride if isinstance(proof, Returning) else 1)

    def moment(samples: int) -> str:
        return f"step {samples}" if core.time == "step" else f"time {float(samples * period):g}"

    lengths = [samples for pieces in proof.starts for samples in pieces.samples.tolist() if samples != NO_START]
    name, end = policy_of(core, proof.action).action.name, moment(max(lengths, default=0))
    count = "One tube holds" if len(lengths) == 1 else f"{len(lengths):,} tubes hold"
    if isinstance(proof, Returning):
        again = f"{proof.samples} samples" if core.time != "continuous" else f"{float(proof.samples * period):g}"
        inside = f"By {end} the state is" if any(lengths) else "Every start is"
        return [
            f"From every start, {name} stays safe for ever.",
            f"{inside} in an ellipsoid, to which the state returns safely every {again}.",
            *["From that ellipsoid on, it stays in the goal."] * core.promise.has_goal,
        ]
    if isinstance(proof, LedToTable):
        return [
            f"From every start, {name} stays safe until the measured state is in a table's cells, by {end} at most.",
            "From each of those cells, some action stays safe and in them.",
        ]
    what = f"stays safe and enters the goal by {end}" if core.promise.has_goal else f"stays safe until {end}"
    return [f"From every start, {name} {what}. Nothing is promised after that.", f"{count} all of those runs."]
