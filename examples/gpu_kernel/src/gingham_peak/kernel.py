"""The kernel, in gingham's IR. A group takes a row, and each thread keeps a peak and a sum."""

import math
from collections.abc import Sequence

from gingham.plugin.compiler import CompositeKernel
from gingham.plugin.gpu import GpuTraits
from gingham.plugin.kernel import Array, Builder, Routine, Value, call, constant

_LOWEST = -3e38  # Not minus infinity, whose difference from itself is NaN.


def write_log_sum_exp(
    kernel: CompositeKernel, arrays: Sequence[Array], traits: GpuTraits
) -> Routine:
    (x, result), shape, threads = arrays, kernel.inputs[0].shape, traits.group_size
    code = Builder(arrays, reach=math.prod(shape))
    length = code.argument(shape[-1], "length")  # So every length shares one build.
    peak, total = code.variable("float32", _LOWEST), code.variable("float32", 0)

    def absorb(other_peak: Value, other_total: Value) -> None:
        higher = code.let(call("max_or_nan", peak, other_peak))
        own = total * call("exp", peak - higher)
        code.assign(total, own + other_total * call("exp", other_peak - higher))
        code.assign(peak, higher)

    with code.loop(code.thread, length, threads) as column:
        absorb(code.load(x, code.group * length + column), constant(1, "float32"))

    # Half of the remaining threads hand their pair to the other half, until one is left.
    pairs = code.local("float32", 2 * threads)
    while (threads := threads // 2) > 0:
        with code.when((code.thread >= threads) & (code.thread < 2 * threads)):
            code.store_vector(pairs, 2 * code.thread, [peak, total])
        code.barrier()
        with code.when(code.thread < threads):
            absorb(*code.load_vector(pairs, 2 * (code.thread + threads), 2))

    with code.when(code.thread.equals(0)):
        code.store(result, code.group, peak + call("log", total))
    return code.finish("log_sum_exp", math.prod(shape[:-1]), traits.group_size)
