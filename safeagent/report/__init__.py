"""A verdict to look at: one HTML page, a summary for notebooks, and maps on matplotlib axes."""

from safeagent.report.against_time import plot_tubes
from safeagent.report.page import report_html, save_report, summary_html
from safeagent.report.plots import plot_action, plot_claim, plot_path, plot_region, plot_verdict
from safeagent.report.recoverable import plot_recoverable
from safeagent.report.shares import plot_share

__all__ = [
    "plot_action",
    "plot_claim",
    "plot_path",
    "plot_recoverable",
    "plot_region",
    "plot_share",
    "plot_tubes",
    "plot_verdict",
    "report_html",
    "save_report",
    "summary_html",
]
