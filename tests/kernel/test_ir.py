"""The kernel IR: what it refuses, and that folding keeps an expression's value."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gingham.plugin.kernel import (
    Array,
    Builder,
    MatrixUnit,
    Value,
    call,
    constant,
    select,
    statements,
)

TABLE = Array("table", "float32", "global", is_written=False)
FLOAT, BYTE, COUNT = (Value("name", dtype, "x") for dtype in ("float32", "uint8", "int32"))
OTHER = Array("other", "float32", "global")
SUM = MatrixUnit(8, 8, 8, 32).fragment("sum", "float32")


def escaped_name(code):
    with code.when(code.thread < 3):
        doubled = code.load(TABLE, 0) * 2
        code.let(doubled)
    code.let(doubled)
    code.finish("escaped", 1, 1)


def escaped_counter(code):
    with code.loop(0, 4) as turn:
        pass
    code.load(TABLE, turn)
    code.finish("escaped", 1, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda code: FLOAT + COUNT, "Expected float32, but got int32"),
        (lambda code: COUNT * 0.5, "0.5 cannot be used as int32"),
        (lambda code: BYTE + BYTE, r"`\+` takes .* but got uint8"),
        (lambda code: COUNT / 2, "`divide` takes float32, float64"),
        (lambda code: call("exp", COUNT), "`exp` takes"),
        (lambda code: FLOAT.bitcast("int64"), "bits of float32 cannot be read as int64"),
        (lambda code: FLOAT.cast("bfloat16"), "no values of bfloat16"),
        (lambda code: select(COUNT, 1, 2), "Expected bool"),
        (lambda code: 1 if COUNT < 3 else 2, "Use `builder.when` or `select`"),
        (lambda code: code.assign(FLOAT, 1), "Only what `builder.variable` returns"),
        (lambda code: code.load(TABLE, FLOAT), "Expected float32|index must be"),
        (lambda code: code.store(TABLE, 0, FLOAT), "table may only be read"),
        (lambda code: code.otherwise(), "must follow a `when`"),
        (lambda code: code.when(code.thread == 0), "Use `equals` or `differs`"),
        (lambda code: code.when(code.thread != code.group), "Use `equals` or `differs`"),
        (lambda code: call("fma", FLOAT), "`fma` takes 3 operands, but got 1"),
        (lambda code: call("exp2", FLOAT), "has no `exp2`"),
        (lambda code: code.variable("flaot32", 0), "no values of flaot32"),
        (lambda code: code.local("flaot32", 4), "no values of flaot32"),
        (lambda code: constant(1, "flaot32"), "no values of flaot32"),
        (lambda code: code.argument(1, "n", "float32"), "must be int32 or int64"),
        (lambda code: escaped_name(code), r"v_\d+ is used outside the block that declares it"),
        (lambda code: escaped_counter(code), r"i_\d+ is used outside the block"),
        (lambda code: (code.leave_loop(), code.finish("stray", 1, 1)), "not directly in a `loop`"),
        (lambda code: (code.load(OTHER, 0), code.finish("lost", 1, 1)), "other was not given"),
        (lambda code: code.matrix(SUM, 0) + 1, "no values of matrix"),
        (lambda code: code.matrix(SUM, 0, 1, 2), "holds 2 of this matrix, not 3"),
        (lambda code: code.load_matrix(SUM, TABLE, 0, 8), "needs local memory"),
        (lambda code: code.load_matrix(SUM, code.local("float32", 99), 0, 9), "16 bytes apart"),
        (lambda code: code.multiply_matrices(*[code.matrix(SUM, 0)] * 3), "its left and right"),
    ],
)
def test_a_mistake_is_refused_before_any_driver_sees_it(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(Builder([TABLE]))


def test_a_known_condition_leaves_no_branch():
    code = Builder([TABLE])
    for is_known in (True, False):
        with code.when((code.thread < 3) | True if is_known else (code.thread < 3) & False):
            code.barrier(orders_global=is_known)
    assert code.body == [statements.Barrier(True)]


def test_narrow_neighbours_travel_as_whole_words():
    halves = Array("halves", "uint16", "global")
    code = Builder([halves])
    code.store_vector(halves, 8, code.load_vector(halves, 0, 8))
    load, store = code.body
    assert [each.dtype for each in (*load.names, *store.values)] == ["uint32"] * 8


MEANINGS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "remainder": operator.mod,
    "and": operator.and_,
    "shift_right": operator.rshift,
    "cast": int,
}
POSITIONS = st.recursive(
    st.sampled_from(["x", 0, 1, 2, 7]),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.mul]), inner, inner)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]), inner, st.sampled_from([1, 3, 8])
        )
    ),
    max_leaves=8,
)


def built(tree, leaf):
    return (
        tree[0](built(tree[1], leaf), built(tree[2], leaf))
        if isinstance(tree, tuple)
        else leaf(tree)
    )


def evaluated(value, x):
    if value.op in ("name", "constant"):
        return x if value.op == "name" else value.known
    return MEANINGS[value.op](*[evaluated(operand, x) for operand in value.operands])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(POSITIONS, st.integers(0, 11))
def test_folding_positions_keeps_their_value(tree, x):
    value = built(tree, lambda leaf: COUNT if leaf == "x" else constant(leaf, "int32"))
    assert evaluated(value, x) == built(tree, lambda leaf: x if leaf == "x" else leaf)
