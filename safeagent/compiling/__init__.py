"""How kernels are compiled, vectorised and cached. Nothing here is arithmetic."""
