"""`safeagent demo`."""

from io import BytesIO
from pathlib import Path

from matplotlib.figure import Figure

from safeagent import report
from safeagent.cli.common import progress_bar
from safeagent.compiling.first_run import ahead
from safeagent.loading import load
from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically
from safeagent.prove import wording
from safeagent.prove.verdict import Proved, Refuted
from safeagent.prove.verification import verify
from safeagent.training import train

_FREE_STEPS = 20


def demo(*, out: Path = Path("safeagent-demo.png"), trials: int = 2000) -> int:
    """Refute one controller, prove its repair, and learn with and without the shield.

    Args:
        out: Where to put the picture, as PNG.
        trials: Learning trials for each of 16 runs.
    """
    if trials < 1 or out.suffix.lower() != ".png":
        raise ModelError(f"--trials must be at least 1, and --out must end in .png. Got {trials} and {out}.")
    with ahead(_learn_a_little):
        _show(out, trials)
    return 0


def _learn_a_little() -> None:
    train("pendulum-mixed", 1, shield=False)


def _show(out: Path, trials: int) -> None:
    print("A pendulum hangs at rest, and its motor is too weak to lift it. It has to be pumped up, like a swing.")
    repaired = load("pendulum-mixed")
    pump = {"pump": {"u": "u_max if forward else -u_max"}}
    obvious = repaired.replace(name="the obvious pump", actions=dict.fromkeys(repaired.actions) | pump)

    print("\n1. The obvious controller always pushes along the motion. Does it always gain energy?")
    with progress_bar("verifying") as progress:
        stalls = verify(obvious, progress=progress)
    if not isinstance(stalls, Refuted):
        raise SystemExit(f"expected a refutation, and got {stalls}")
    print(f"   Refuted. It stalls at {wording.point(stalls.counterexample)}, where gravity balances the motor.")

    print("\n2. The repair halves the torque near such angles. The agent may also push either way as it likes.")
    with progress_bar("verifying") as progress:
        proof = verify(repaired, progress=progress)
    if not isinstance(proof, Proved):
        raise SystemExit(f"expected a proof, and got {proof}")
    print(f"   Proved. From every state some action gains {proof.delta:g} of energy, so {proof.step_bound} are enough.")

    print("\n3. Now learn the quickest swing-up, first with no shield and then behind the proof.")
    figure = Figure(figsize=(12.6, 4.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for label, shield, free_steps in (("unshielded", False, None), ("shielded", proof.certificate, _FREE_STEPS)):
        with progress_bar(label) as progress:
            found = train(repaired, trials, runs=16, shield=shield, free_steps=free_steps, progress=progress)
        print(
            f"   {label:10} {found.timeouts:4} time-outs; the swing-up takes {found.final_test_cost:.2f} s in the end."
        )
        found.plot(right, label=f"{label} ({found.timeouts} time-outs)", kinds=("test",))
    print(f"   The shield leaves {_FREE_STEPS} actions free, and every trial ends within {found.shield.step_bound}.")

    report.plot_region(stalls, left).set_title("Refuted: the obvious pump stalls")
    report.plot_action(proof, "plus", middle).set_title("Proved: where pushing right descends")
    right.set_title("Learning: the cost of test trials")
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_atomically(out, picture.getvalue())
    print(f"\nThe picture is in {out}. `safeagent init` starts a model of your own.")
