"""The tube: one rigorous step that carries a set of states through a sample, at a cost polynomial in the states.

forms      affine forms, and their arithmetic with rounding
evaluate   the expression graph on affine forms
node_rules the part of that which reads only bounds
response   how a linear system responds over one step: an enclosure of the matrix exponential's integral
flow       one step of a differential equation
merging    fewer generators for a slightly larger set
sample     law, flow, jump and tests, sample after sample
loop       a model and an action, laid out for those kernels
tube       what Python code holds: a start, and the set that it has become
trimming   a tube that lets go of the runs that have entered the goal
quadratic  whether a set lies within an ellipsoid

For one sample from an ellipsoid on which the loop bends more than it contracts:

polynomials  Taylor models over the unit ball, and their arithmetic with rounding
taylor       law, flow and jump on those
"""
