"""The evidence for a proof, and its versioned file."""

from safeagent.certificate.descent import Descent, DropCells
from safeagent.certificate.evidence import Certificate
from safeagent.certificate.fields import InvalidCertificate
from safeagent.certificate.pointwise import Equilibrium, Proof
from safeagent.certificate.proof import CellProof, Cells, TaskProof
from safeagent.certificate.ranks import RankCells, Ranks
from safeagent.certificate.tree import Tree

__all__ = [
    "CellProof",
    "Cells",
    "Certificate",
    "Descent",
    "DropCells",
    "Equilibrium",
    "InvalidCertificate",
    "Proof",
    "RankCells",
    "Ranks",
    "TaskProof",
    "Tree",
]
