"""The evidence for a proof, and its versioned file."""

from safeagent.certificate.evidence import Cells, Certificate, Equilibrium, Proof, TaskProof
from safeagent.certificate.fields import InvalidCertificate
from safeagent.certificate.tree import Tree

__all__ = ["Cells", "Certificate", "Equilibrium", "InvalidCertificate", "Proof", "TaskProof", "Tree"]
