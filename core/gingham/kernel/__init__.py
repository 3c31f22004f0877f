"""A small typed language for GPU kernels, which a renderer turns into a driver's own.

`values` are pure expressions, with Python's operators. `statements` hold them, in routines and
kernels. A `Builder` appends statements, and checks their types as it goes. The `checker`
then follows each name through its block. `matrices` are the operands of a matrix unit.
"""
