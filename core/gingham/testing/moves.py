"""The ways in which a random graph grows, each with how often it is taken."""

from __future__ import annotations

import math
import string

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.composites.attention import Operands
from gingham.core.ops.elementwise import cast, clamp, select
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import constant
from gingham.core.ops.reductions import accumulator
from gingham.errors import GradientError
from gingham.testing.builder import Builder, Moves
from gingham.testing.cases import control
from gingham.testing.cases.elementwise import plain_ops

_MOST_NESTING = 2


def _elementwise(build: Builder) -> Node:
    x, random = build.pick(), build.random
    op = random.choice(plain_ops(x.dtype))
    if x.dtype != "bool" and build.chance(0.4):
        op = random.choice([ops.Add, ops.Subtract, ops.Multiply, ops.Relu])()
    operands = [x, *[_partner(build, x, x.dtype) for _ in range(op.arity - 1)]]
    random.shuffle(operands)
    if dtypes.is_float(x.dtype):
        if isinstance(op, ops.Exp | ops.Expm1 | ops.Power):
            operands[-1] = clamp(operands[-1], -2, 2)
        if isinstance(op, ops.Divide | ops.Remainder | ops.Arctan2):
            operands[1] = operands[1] * operands[1] + 0.5
        if isinstance(op, ops.Sqrt | ops.Log | ops.Log1p | ops.Power):
            operands[0] = operands[0] * operands[0] + 0.5
    return op(*operands)


def _partner(build: Builder, x: Node, dtype: DType) -> Node:
    """Return a value that broadcasts with `x`."""
    if build.chance(0.15):
        return constant(build.random.choice([0, 1, 2, 0.5, 3]), dtype)
    if build.chance(0.5):
        return build.operand(x.shape, dtype)
    shape = tuple([1 if build.chance(0.4) else extent for extent in x.shape])
    return build.operand(shape[build.random.randint(0, x.rank) :], dtype)


def _select(build: Builder) -> Node:
    x = build.pick()
    return select(_partner(build, x, "bool"), x, _partner(build, x, x.dtype))


def _cast(build: Builder) -> Node:
    return build.converted(build.pick(), build.dtype())


def _transpose(build: Builder) -> Node:
    x = build.pick()
    return views.transpose(x, build.some(x.rank, x.rank))


def _reshape(build: Builder) -> Node:
    x = build.pick()
    shape, left = [], x.size
    for _ in range(build.random.randint(0, 3)):
        shape.append(build.random.choice([n for n in range(1, 34) if left % n == 0]))
        left //= shape[-1]
    return views.reshape(x, build.random.sample([*shape, left], len(shape) + 1))


def _broadcast(build: Builder) -> Node:
    x = build.pick()
    axis = build.random.randint(0, x.rank)
    before, after = x.shape[:axis], x.shape[axis:]
    return views.broadcast(
        views.reshape(x, (*before, 1, *after)), (*before, build.extent(x.size), *after)
    )


def _slice(build: Builder) -> Node:
    x, axis = build.ranked()
    step = build.random.choice([1, 1, 1, 2, 3, -1, -2])
    picked = range(x.shape[axis])[::step]
    picked = picked[build.random.randint(0, len(picked) // 2) :][
        : build.random.randint(1, len(picked) + 1)
    ]
    return views.narrow(x, axis, picked.start if picked else 0, len(picked), step)


def _windows(build: Builder) -> Node:
    x, axis = build.ranked()
    size = build.random.randint(1, max(1, min(3, x.shape[axis] // 2)))
    windows = ops.Windows(axis, size, build.random.randint(1, 3), build.random.randint(1, 2))(x)
    return windows if build.chance(0.5) else ops.Reduce("max", (axis + 1,), True)(windows)


def _iota(build: Builder) -> Node:
    x, axis = build.ranked()
    return select(views.positions(x.shape, axis) < build.operand((), "int32") + 3, x, 0)


def _pad(build: Builder) -> Node:
    x = build.pick()
    widths = [
        (build.random.choice([0, 0, 1, 2]), build.random.choice([0, 0, 1, 3])) for _ in x.shape
    ]
    fill = constant(0, x.dtype) if build.chance(0.6) else build.operand((), x.dtype)
    return ops.Pad(tuple(widths))(x, fill)


def _concatenate(build: Builder) -> Node:
    x, axis = build.ranked()
    extents = build.random.choices([1, 2, 5, x.shape[axis]], k=build.random.randint(1, 2))
    parts = [x, *[build.operand(views.replaced(x.shape, axis, n), x.dtype) for n in extents]]
    return ops.Concatenate(axis)(*build.random.sample(parts, len(parts)))


def _reduce(build: Builder) -> list[Node]:
    x, _ = build.ranked()
    axes = tuple(sorted(build.some(x.rank, 1)))
    kind = build.random.choice(("sum", "sum", "sum", "max", "min", "prod"))
    if kind in ("sum", "prod"):
        x = build.number(x)
    depth = max(1, math.prod(x.shape[axis] for axis in axes))
    if dtypes.is_float(x.dtype) and kind == "prod":
        x = ops.Tanh()(x) / depth + 1
    reduced = ops.Reduce(kind, axes)(x)  # type: ignore[arg-type]
    if dtypes.is_float(x.dtype) and kind == "sum" and depth > 50:
        reduced = reduced / depth
    kept = views.reshape(reduced, [1 if i in axes else n for i, n in enumerate(x.shape)])
    return [reduced] if x.dtype == "bool" or build.chance(0.5) else [reduced, x - kept]


def _order(build: Builder) -> Node:
    x, axis = build.ranked()
    choices = [ops.ArgSort()(x), ops.CumulativeSum(axis)(build.number(x))]
    if x.size:
        choices.append(ops.TopK(build.random.randint(1, min(5, x.shape[-1])))(x))
        choices += [ops.ArgExtreme(kind, (axis,))(x) for kind in ("max", "min")]
    return build.random.choice(choices)


def _scaled(product: Node, depth: int) -> Node:
    return product * depth**-0.5 if dtypes.is_float(product.dtype) and depth > 8 else product


def _dot(build: Builder) -> Node:
    x, random = build.number(build.pick()), build.random
    own = string.ascii_lowercase[: x.rank]
    extents = dict(zip(own, x.shape, strict=True))
    summed = random.sample(own, min(x.rank, random.choice([0, 1, 1, 1, 1, 2, 3])))
    kept = [label for label in own if label not in summed]
    other = summed + [label for label in kept if build.chance(0.2)]
    for label in "yz"[: random.choice([0, 1, 1, 1, 2])]:
        extents[label] = build.extent(
            max(math.prod(map(extents.__getitem__, labels)) for labels in (kept, other))
        )
        kept.append(label)
        other.append(label)
    for labels in (kept, other):
        if build.chance(0.4):
            random.shuffle(labels)
    y = build.operand(tuple([extents[label] for label in other]), x.dtype)
    (left, x), (right, y) = random.sample([(own, x), ("".join(other), y)], 2)
    product = ops.Dot(left, right, "".join(kept))(x, y)
    return _scaled(product, math.prod(extents[label] for label in summed))


def _conv(build: Builder) -> Node:
    x, random = build.number(build.pick(), dtypes.FLOATS), build.random
    if not 3 <= x.rank <= 5 or x.shape[-1] > 130:
        x = build.operand(
            (*build.shape(random.randint(2, 3))[:-1], 5, 4, random.choice([1, 3, 32]))[-4:], x.dtype
        )
    rank, channels = x.rank - 2, x.shape[-1]
    if not channels or x.size > build.limit:
        return x
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = random.choice([1, 1, channels, random.choice(divisors)])
    filters = groups * random.choice([1, 1, 2] if groups > 1 else [1, 3, 8, 17, 32])
    window = random.choices([1, 3, 4, 5, 7] if groups == channels > 1 else [1, 2, 3, 3, 3], k=rank)
    padding = [(random.randint(-1, 2), random.randint(n - 2, max(2, n - 1))) for n in window]
    strides, dilations, spread = (
        tuple(random.choices([1, 2, 2, 3], k=rank)) if build.chance(0.25) else (1,) * rank
        for _ in range(3)
    )
    kernel = build.operand((*window, channels // groups, filters), x.dtype)
    conv = ops.Conv(strides, tuple(padding), dilations, spread, groups)
    return _scaled(conv(x, kernel), kernel.size // filters)


def _rows(build: Builder) -> Node:
    x = build.number(build.ranked()[0], dtypes.FLOATS)
    axes, kind = tuple(sorted(build.some(x.rank, 1))), build.random.random()
    if not x.size:
        return x
    if kind < 0.35:
        return ops.Softmax(axes)(x)
    if kind < 0.7:
        affine = [_partner(build, x, x.dtype) for _ in range(build.random.randint(0, 2))]
        return ops.Normalize(axes, 0.25, centred=build.chance(0.5))(x, *affine)
    labels = cast(build.indices(x.shape[:-1], x.shape[-1]), "int32")
    return ops.CrossEntropy()(x, labels).results()[0]


def _quantized_dot(build: Builder) -> list[Node]:
    if not {"int8", "uint8"} <= {*build.inputs.dtypes}:
        return [build.pick()]
    random, x = build.random, build.number(build.pick(), ("int8", *dtypes.FLOATS))
    if x.rank != 2 or not x.size:
        x = build.operand((random.choice([1, 1, 3, 11]), random.choice([7, 32, 72])), x.dtype)
    depth, columns = x.shape[1], random.choice([5, 64, 72, 131])
    op = ops.QuantizedDot(columns, random.choice([None, 0, 1]))
    shape = [
        (n + 1) // 2 if axis == op.packed_axis else n for axis, n in enumerate((depth, columns))
    ]
    codes = build.operand(tuple(shape), random.choice(["int8", "uint8"]))
    if x.dtype == "int8" or build.chance(0.3):
        return [op(x, codes)]
    scales, zeros = (build.operand((3, columns), dtype) for dtype in (x.dtype, codes.dtype))
    return [op(x, codes, scales, zeros, cast(build.indices((depth,), 3), "int32"))]


def _attention(build: Builder) -> list[Node]:
    x, random = build.number(build.pick(), dtypes.FLOATS), build.random
    if x.rank != 4 or not x.size:
        heads, depth = random.choice([1, 2, 3, 4]), random.choice([1, 5, 16, 16, 32, 40])
        batch = random.choice([1, 2])
        x = build.operand((batch, build.extent(batch * heads * depth), heads, depth), x.dtype)
    batch, queries, heads, depth = x.shape
    key_heads = random.choice([n for n in range(1, heads + 1) if heads % n == 0])
    keys = build.extent(batch * heads * max(queries, depth))
    causal, biased, masked, drops, caps = map(build.chance, (0.5, 0.3, 0.4, 0.2, 0.1))
    has_offset = causal and build.chance(0.4)
    op = ops.Attention(
        1 / depth, causal, biased, masked, has_offset, 0.25 if drops else 0.0, 2.0 if caps else 0.0
    )

    def like_scores(dtype: DType) -> Node:
        shape = [1 if build.chance(0.4) else n for n in (batch, heads, queries, keys)]
        return build.operand(tuple(shape), dtype)

    operands = Operands(
        x,
        build.operand((batch, keys, key_heads, depth), x.dtype),
        build.operand((batch, keys, key_heads, random.choice([depth, depth, 3])), x.dtype),
        like_scores(accumulator(x.dtype)) if biased else None,
        like_scores("bool") if masked else None,
        (build.operand((), "int32") & 15) - 3 if has_offset else None,
        build.operand((2,), "uint32") if drops else None,
    )
    output = op(*operands.present()).results()[0]
    if build.chance(0.5):
        return [output]
    found = backpropagate([output], [build.operand(output.shape, x.dtype)], operands[:3])
    return [output, *filter(None, found)]


def _gather(build: Builder) -> Node:
    x, axis = build.ranked()
    shape = tuple(build.random.choices([1, 2, 5, 17], k=build.random.randint(0, 2)))
    return ops.Gather(axis)(x, build.indices(shape, x.shape[axis])) if x.size else x


def _scatter(build: Builder) -> Node:
    x, axis = build.ranked()
    x, random = build.number(x), build.random
    shape = tuple(random.choices([1, 2, 3, min(9, x.shape[axis])], k=random.randint(0, 2)))
    updates = build.operand(views.replaced(x.shape, axis, *shape), x.dtype)
    kind = random.choice(("sum", "sum", "replace", "max", "min", "prod"))
    return ops.Scatter(kind, axis)(x, build.indices(shape, x.shape[axis]), updates)  # type: ignore[arg-type]


def _dynamic(build: Builder) -> Node:
    x = build.pick()
    shape = tuple([build.random.choice([n, min(n, 1), -(-n // 2)]) for n in x.shape])
    starts = [build.indices((), extent) for extent in x.shape]
    if build.chance(0.5):
        return ops.DynamicSlice(shape)(x, *starts)
    return ops.DynamicUpdate()(x, build.operand(shape, x.dtype), *starts)


def _control(build: Builder) -> list[Node]:
    if build.depth == _MOST_NESTING:
        return []
    random, kind = build.random, build.random.random()
    carries = [build.pick() for _ in range(random.randint(1, 3))]
    others = [build.pick() for _ in range(random.randint(0, 2))]
    if kind < 0.5:
        length = random.choice([0, 1, 2, 2, 3, 3, 5])
        stepped = carries[: random.randint(0, 2)]
        sequences = [build.operand((length, *node.shape), node.dtype) for node in stepped]
        step = build.body(carries, random.randint(0, 2))
        return control.scan(step, length, carries, sequences, others, build.chance(0.3))
    if kind < 0.7:
        return control.repeat(build.body(carries), build.operand((), "int32") & 3, carries, others)
    if kind < 0.9:
        branches = [build.body(carries) for _ in range(random.randint(1, 3))]
        index = cast(build.indices((), len(branches)), "int32")
        return control.switch(index, branches, carries + others)
    body = control.graph_of(build.body(carries), [node.spec for node in carries + others])
    return ops.Remat(body)(*carries, *others).results()


def _gradient(build: Builder) -> list[Node]:
    x = build.pick()
    if not dtypes.is_float(x.dtype):
        return []
    leaves = [node for node in ancestors([x]) if node.op.name == "parameter"]
    upstream = (
        views.full(x.shape, 1, x.dtype) if build.chance(0.3) else build.operand(x.shape, x.dtype)
    )
    try:
        found = backpropagate([x], [upstream], leaves)
    except GradientError:  # There is a while loop on the way.
        return []
    return [node for node in found if node is not None]


MOVES: Moves = {
    _elementwise: 12,
    _select: 1,
    _cast: 2,
    _transpose: 3,
    _reshape: 3,
    _broadcast: 2,
    _slice: 3,
    _windows: 1,
    _iota: 1,
    _pad: 2,
    _concatenate: 2,
    _reduce: 5,
    _order: 1,
    _dot: 4,
    _conv: 2,
    _rows: 2,
    _attention: 1,
    _quantized_dot: 1,
    _gather: 2,
    _scatter: 1,
    _dynamic: 1,
    _control: 3,
    _gradient: 3,
}
