"""Perkins (2002), Theorem 6.4: with noise on the joints, FL1 lowers L by some delta with some probability p > 0."""

import safeagent as sa

fastest = ["-pi / k", "pi / k"]
formulation = sa.load("arm-noisy-free").replace(
    name="theorem-6-4",
    actions=dict.fromkeys(["FL2", "FL3", "FL4", "FL5"]),
    # The theorem's states have L up to 104, and that level set reaches speeds of 12.2.
    state={"w1": [-15, 15], "w2": [-15, 15], "w3": [-15, 15]},
    task={"start": {"w1": fastest, "w2": fastest, "w3": fastest}},
)
