"""The minimal core: dtypes, the op registry, the checks of users' data, and devices.

It knows no tensor, no compiler, no driver and no Keras.
"""
