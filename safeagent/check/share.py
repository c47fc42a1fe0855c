"""Confirm that a certificate proves a formulation for some share of its starts."""

from dataclasses import dataclass
from pathlib import Path

from safeagent.certificate import Certificate, InvalidCertificate
from safeagent.check.checker import Checked, Progress, check_certificate
from safeagent.check.rules.share import StartSpace
from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation


@dataclass(frozen=True)
class CheckedShare(Checked):
    share: float  # At least, by volume.


@ieee()
def check_share(
    certificate: Certificate | str | Path,
    against: Formulation,
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> CheckedShare:
    """Find a lower bound on the share of the starts of `against` from which the certificate proves its task.

    The certificate states no share: this checks it, and measures its starts. Raises InvalidCertificate if it is not
    valid, or differs from `against` in more than `start`.
    """
    if not isinstance(certificate, Certificate):
        certificate = Certificate.load(certificate)
    space, asked = StartSpace(against.core), _narrowed(certificate, against)
    checked = check_certificate(certificate, asked, jobs=jobs, progress=progress)
    return CheckedShare(checked.certificate, checked.trusted, space.measure(asked.core).at_least)


def _narrowed(certificate: Certificate, against: Formulation) -> Formulation:
    """`against`, with the certificate's starts in place of its own."""
    start = certificate.formulation.tables().get("task", {}).get("start")
    try:
        return against.replace(task={"start": start})
    except ModelError as error:
        raise InvalidCertificate(f"its starts are not those of {against.name!r}: {error}") from None
