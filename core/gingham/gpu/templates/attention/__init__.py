"""Flash attention: a group keeps a block of rows, and streams the other side past them.

No more than a block of scores ever exists. `blocking` chooses the sizes, `blocks` has the steps
that the kernels share, `forward` gives the output, and `backward` the gradients. Each result has
one owner, so there are no atomics, at the price of computing the scores twice going backwards.
`decoding` is for a few queries over a cache.
"""
