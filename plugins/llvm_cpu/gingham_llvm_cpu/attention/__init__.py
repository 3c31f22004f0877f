"""Flash attention: the scores exist only a block at a time, in a cache.

The softmax is online: each query keeps the highest score so far, and scales what it has summed
when that rises. The gradient computes the scores again. Heads that share their keys become the
rows of one problem, so the keys are read once for all of them.
"""
