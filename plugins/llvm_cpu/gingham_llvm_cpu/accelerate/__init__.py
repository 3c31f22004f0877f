"""Large float32 products on macOS, by the BLAS in Apple's Accelerate framework.

Apple's processors have matrix units that NEON code cannot reach. Whether they are faster than our
GEMM, and from what size, is timed on the machine itself.
"""
