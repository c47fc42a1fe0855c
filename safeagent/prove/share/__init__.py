"""A proof for a share of the starts, where there is none for all.

narrowing  boxes of starts, as the formulation that has only those
search     the turns that the methods take, and the best share that they find
nested     a method for any prover: ever larger sets of starts, while it proves them
"""
