"""`keras.ops.linalg`."""

# ruff: noqa: F401
from keras_gingham.src.ops.core.gradients import jvp
from keras_gingham.src.ops.linalg.decompositions import (
    cholesky,
    cholesky_inverse,
    det,
    eig,
    eigh,
    inv,
    lstsq,
    lu_factor,
    matrix_power,
    matrix_rank,
    pinv,
    qr,
    solve,
    solve_triangular,
    svd,
)
from keras_gingham.src.ops.linalg.norms import norm
