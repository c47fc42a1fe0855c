"""Formulations, the expression graph, the parser and the file format."""
