"""Products that read their weights as they are stored: floats, half floats, bytes or nibbles.

A product of few rows is as fast as its weights arrive from memory, so `gemv` decodes them in
registers. Many rows of floats by quantized weights are the usual GEMM, whose panels a `prologue`
fills. Both decode with a `Reader`, and neither needs a second copy of a weight.
"""
