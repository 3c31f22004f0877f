"""The compiler's passes. `planning` runs them, and the package's own docstring gives the order."""
