"""`safeagent check`."""

import time
from pathlib import Path
from typing import Any

from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.certificate.wording import assumptions, kept_set, percentage
from safeagent.check.checker import check_certificate
from safeagent.check.jobs import require
from safeagent.check.rules.chance import chance_of
from safeagent.cli import common
from safeagent.model.errors import ModelError

_REPLAYED = (
    "  The log holds: {plans:,} plans in {decisions:,} decisions, of which the certificate took {by_certificate:,}.\n"
    "  Each state follows from the one before, within the log's own tolerance of {tolerance:g}."
)


def _replayed(certificate: Certificate, log: Path) -> dict[str, float]:
    from safeagent.check.rules.recovery_log import UnreadableLog, replay  # Tubes take a while to import.

    try:
        with log.open(encoding="utf-8-sig") as lines:
            return replay(certificate, lines)._asdict()
    except (OSError, UnicodeError) as error:
        raise UnreadableLog(f"cannot read {log} as a log of plans: {error}") from None


def check(
    certificate: Path,
    *,
    against: str | None = None,
    share: float | None = None,
    plans: Path | None = None,
    jobs: common.Jobs = None,
    set_: common.Set = None,
    define: common.Define = None,
    json: common.Json = False,
) -> int:
    """Confirm a certificate. Exits 0 for a valid proof, 1 for an invalid one, 2 if the file cannot be read.

    Args:
        certificate: A file written by `verify --out` or `synthesize --out`.
        against: Also require that it is about this formulation, with --set and --define applied.
        share: With --against: accept a proof for fewer starts, if they are at least this share of all, by volume.
        plans: Also replay this log of a run behind the certificate's shield, from `safeagent.log_plans`.
    """
    if against is None and (set_ or define):
        raise ModelError("--set and --define change the formulation of --against, so give that too.")
    if share is not None and (against is None or not 0 <= share <= 1):
        raise ModelError("--share is a number from 0 to 1: the least share of the starts of --against. Give both.")
    if jobs is not None and jobs < 1:
        raise ModelError(f"--jobs {jobs}: it must be at least 1.")
    began, code = time.perf_counter(), common.BAD_INPUT
    formulation = None if against is None else common.open_formulation(against, set_, define)
    result: dict[str, Any] = {"valid": False, "trusted": []}
    try:
        loaded, code = Certificate.load(certificate), common.REFUTED
        with common.progress_bar("checked") as progress:
            if formulation is None or share is None:
                checked = check_certificate(loaded, formulation, jobs=jobs, progress=progress)
            else:
                from safeagent.check.share import check_share

                checked = check_share(loaded, formulation, jobs=jobs, progress=progress)
                result["share"] = checked.share
                require(checked.share >= share, f"it is proved only for {percentage(checked.share)} of the starts")
        result |= {} if plans is None else {"replayed": _replayed(loaded, plans)}
        result |= {"valid": True, "trusted": checked.trusted, "sure": chance_of(loaded) is None and loaded.risk is None}
        result |= {} if loaded.risk is None else {"risk": loaded.risk, "expected_steps": loaded.expected_steps}
        result |= {"kept": kept_set(loaded), "assumptions": assumptions(loaded.formulation.core)}
        code = common.PROVED
    except (InvalidCertificate, ModelError) as error:
        from safeagent.check.rules.recovery_log import UnreadableLog

        code = common.BAD_INPUT if isinstance(error, UnreadableLog) else code
        result["error"] = str(error)
        common.fail(str(error), False)
    if json:
        common.emit(result | {"seconds": time.perf_counter() - began})
    elif result["valid"]:
        by_chance = "" if result["sure"] else " Its task holds with a probability, not surely."
        by_chance += "" if loaded.risk is None else f" The risk is at most {loaded.risk}."
        print(f"valid: {loaded.formulation.name}, checked in {time.perf_counter() - began:.3g} s.{by_chance}")
        if share is not None:
            print(f"  It is proved for at least {percentage(result['share'])} of the starts, by volume.")
        if result["kept"]:
            print(f"  The set that is entered and kept is {result['kept']}.")
        if plans is not None:
            print(_REPLAYED.format(**result["replayed"]))
        print("".join(f"  Assumes: {line}\n" for line in result["assumptions"]), end="")
        print("".join(f"  Rests on {step}\n" for step in result["trusted"]), end="")
    return code
