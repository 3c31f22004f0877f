"""The GEMM, which serves every contraction, and the parts that attention and Winograd borrow.

Operands are reached through tables of byte offsets, one for rows or columns and one for depth, so
any strides, and a convolution's overlapping windows, cost the same as a dense matrix. A tile is the
block of results that the micro-kernel sums in registers, and a panel is a tile's width of packed
columns. Depth is counted in the words of a unit, which `units.py` describes.
"""
