"""A shield that allows whatever can be recovered from. The theorem is in check/rules/recovery.py.

An episode is kernels that allocate nothing. Python calls them, and the same source is printed as C.

settings     which certificates recovery can run
recovery     what the kernels of one shield share, and how it is built
state        what they keep of one episode
kernel       their one entrance
keeping      the kept plan, and the handover to the certificate
observation  a first state, and the monitor
decision     masks, and what becomes of a proposal
stored       the cells of a table, and the plans that a certificate holds
clock        ranks, and what the freedom settings leave to a new plan

planner      which plans are put to the tube, and the nearest input that passes
search       sequences of actions that look promising in simulation
setpoints    where to move a setpoint
nearest      the nearest point of a polyhedron. Nothing in these four is trusted

episode      one run, for Python
queries      answers about states, outside of any episode
batch        many runs, for a vector environment
log          the plans of a run, for `safeagent check`
export       the kernels and their data as C
"""
