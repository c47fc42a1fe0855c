"""The tube as a shield runs it: in microseconds a sample, with bounded work, and printable as C.

It follows the same Loop as check/tube, by the same theorems, and with its bounds on functions and on the response of a
flow. It differs in what a formula is linearised in: the few coordinates, and not the many generators. Those are then
moved by one product of matrices. That is as tight for the small sets that grow from a measurement, and looser for wide
ones, which is why proofs do not use it.

zonotope  the set, and how its generators are kept few
forms     the expression graph, linearised on the set
flow      one step of a differential equation
target    whether the set is in the certified region
follow    a plan, sample after sample
sensing   from a measurement to a box that holds the true state
"""
