"""Verify each formulation of a JSON-lines file with whichever safeagent is on the path, and print a line for each.

It uses only what the first release had too, and bounds the work by a count, so that load changes no verdict.
"""

import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import safeagent as sa
from safeagent.prove.effort import MILLISECOND, Effort
from safeagent.prove.verification import decide

CHECKS_ITSELF = any(field.name == "check" for field in dataclasses.fields(Effort))


def outcome(tables, milliseconds, saved):
    """The verdict's status, or "refused", or "rejected" if the certificate is saved and then fails its check."""
    try:
        formulation = sa.Formulation(**tables)
        verdict = decide(
            formulation, Effort(limit=milliseconds * MILLISECOND, **({"check": True} if CHECKS_ITSELF else {}))
        )
    except sa.ModelError as error:
        return "refused", str(error)
    if not verdict:
        return verdict.status, verdict.reason
    if CHECKS_ITSELF:
        verdict.certificate.save(saved)
        try:
            sa.check_certificate(sa.Certificate.load(saved), against=formulation, jobs=1)
        except sa.InvalidCertificate as error:
            return "rejected", str(error)
    return "proved", ""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        for line in sys.stdin:
            question, began = json.loads(line), time.process_time()
            status, reason = outcome(question["tables"], question["milliseconds"], Path(folder) / "proof.cert")
            print(json.dumps({"status": status, "reason": reason, "seconds": time.process_time() - began}), flush=True)
