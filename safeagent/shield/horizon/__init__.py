"""The shield whose plans follow a policy: to the end of a finite time, or back into an ellipsoid that returns.

settings  which certificates it runs, and how long its plans are
planner   which plans are put to the tube
episode   one run, with its clock and its monitor
batch     many runs, side by side
"""
