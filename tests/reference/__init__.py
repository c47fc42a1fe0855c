"""A reference interpreter of formulations, and the comparisons that hold the product to it.

`meaning/` is the interpreter: docs/format.md and docs/guarantees.md as a program, which imports nothing of safeagent.
`generate/` draws formulations and the ways to hand them over, and `compare/` has one module for each layer.
Run `python -m tests.reference --help` for the long version of the test.
"""
