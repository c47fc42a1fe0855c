"""`safeagent export`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from safeagent.cli import common
from safeagent.model.errors import ModelError


def export(
    certificate: Path,
    *,
    c: Annotated[Path | None, Parameter(name="--c")] = None,
    smtlib: Path | None = None,
    prefix: str = "shield",
    recovery: common.Recovery = None,
    free_steps: common.FreeSteps = None,
    budget: common.Budget = None,
    deadline: common.Deadline = None,
    probability: common.Probability = None,
    fallback: str | None = None,
    tolerance: float | None = None,
    json: common.Json = False,
) -> int:
    """Write a certificate's shield as C, or its obligations as SMT-LIB.

    Args:
        certificate: A file from `verify --out` or `synthesize --out`.
        c: The folder for the shield, the action laws and the monitor, in C99.
        smtlib: The folder for the pointwise obligations.
        prefix: Names the C files, and begins every name in them.
        fallback: The action to use outside the certified region, and after a violation.
        tolerance: How far the monitor lets the plant be from the model, relative to 1 + |x|.
    """
    from safeagent.certificate import Certificate

    if c is None and smtlib is None:
        raise ModelError("say what to write: --c DIR for the shield, or --smtlib DIR for the obligations.")
    proof, result = Certificate.load(certificate), dict[str, Any](files=[])
    if c is not None:
        from safeagent.shield import Shield
        from safeagent.shield.export import export_c

        shield = Shield(
            proof, recovery=recovery, free_steps=free_steps or 0, budget=budget, deadline=deadline,
            probability=probability, fallback=fallback, tolerance=tolerance,
        )  # fmt: skip
        result = export_c(shield, c, prefix)._asdict() | {"step_bound": shield.step_bound}
    if smtlib is not None:
        from safeagent.check.smtlib import export as export_smtlib

        result["files"] += export_smtlib(proof, smtlib)
    result["files"] = list(map(str, result["files"]))
    if json:
        common.emit(result)
        return 0
    print("\n".join(f"wrote {path}" for path in result["files"]) or "No obligation needs a solver.")
    if c is not None:
        print(
            "certificate  sha256 {sha256}\n"
            "tables       {table_bytes:,} bytes, for {cells:,} cells\n"
            "episode      {episode_bytes:,} bytes\n"
            "one step     at most {depth} comparisons in the tables, and {operations:,} operations".format(**result)
        )
        if result["samples"]:
            print("recovery     at most {samples:,} samples of tubes, in {workspace_bytes:,} bytes".format(**result))
    return 0
