"""CPU time, with that of the processes that z3 runs in."""

import time
from contextlib import suppress

import psutil


def _of_children():
    """Those that are running, and those that have ended."""
    me = psutil.Process()
    total = me.cpu_times().children_user + me.cpu_times().children_system
    for child in me.children():
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


def timed(function, *arguments, **options):
    """The result, and the CPU seconds that it took."""
    others, began = _of_children(), time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - began + _of_children() - others
