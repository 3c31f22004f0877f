"""The innermost part of a GEMM or of attention. A plugin adds its own for matrix units."""
