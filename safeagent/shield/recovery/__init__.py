"""A shield that allows whatever can be recovered from. The theorem is in check/rules/recovery.py.

recovery   what a shield with `recovery=N` holds, and which certificates it can run
queries    its answers about states, outside of any episode
episode    one run: the kept plan, the handover to the certificate, and the monitor
batch      many runs, for a vector environment
clock      ranks, and what the freedom settings leave to a new plan
sensing    from a measurement to the box of true states
stepper    the compiled rule of a plain shield, as an episode drives it
planner    which plans are put to the tube, and the nearest input that passes
search     sequences of actions that look promising in simulation
setpoints  where to move a setpoint
nearest    the nearest point of a polyhedron

Nothing in the last four is trusted.
"""
