"""Moved to safeagent.numeric.sampling."""

from safeagent.numeric.sampling import corners, in_boxes, sample

__all__ = ["corners", "in_boxes", "sample"]
