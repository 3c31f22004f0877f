"""Functions of tensors with NumPy's meaning. Importing this gives `Tensor` its operators."""

from gingham.numerics.methods import add_to_tensors

add_to_tensors()
