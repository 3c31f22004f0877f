"""Small graphs that reach each template, and devices that pretend to be others."""

from dataclasses import replace

from gingham.compiler.program import Launch, walk
from gingham.core import ops
from gingham.core.devices import find_device
from gingham.core.ops import Graph, views
from gingham.core.ops.control import scan
from gingham.core.ops.elementwise import Tanh
from gingham.core.ops.node import parameter
from gingham.testing import Case
from gingham.testing.generator import with_hostile_data

PRODUCT = ops.Dot("mk", "kn", "mn")


def with_traits(device, **traits):
    return replace(device, traits=replace(device.traits, **traits))


def as_gpu(device, **traits):
    """Return the device, with the groups and tiles that a GPU would get."""
    usual = {"group_size": 256, "accumulators": 64, "units": 4, "barriers_in_branches": True}
    return with_traits(device, **usual | traits)


def as_if_large(device, **traits):
    """Return a GPU that treats a few thousand elements as others do millions."""
    costs = replace(device.traits.costs, fixed_size=2**10, busy_threads=64)
    return as_gpu(device, costs=costs, **traits)


def check(device, build, hostile_seeds=(0, 1)):
    """Hold a graph to the references, and again with zeros, outliers, and NaN or infinities."""
    trial = Case(build.__name__, build).trial()
    trial.check(device)
    for seed in hostile_seeds:
        with_hostile_data(trial, seed).check(device)


def launches_of(device, build):
    trial = Case(build.__name__, build).trial()
    steps = device.compile(trial.graph, trial.roles).plan.main.steps
    return [step for step in walk(steps) if isinstance(step, Launch)]


def product(inputs):
    return [PRODUCT(inputs.normal((37, 70)), inputs.normal((70, 20)))]


def branches(inputs):
    x = inputs.normal((21, 10))
    wide, narrow = (PRODUCT(x, inputs.normal((10, width))) for width in (28, 12))
    weight = inputs.normal((28, 12))
    inputs.update(weight, weight - ops.Dot("km", "kn", "mn")(wide, narrow))
    return []


def reductions(inputs):
    x = inputs.normal((40, 72))
    return [ops.Reduce("sum", (0,))(x), x - views.reshape(ops.Reduce("max", (1,))(x), (40, 1))]


def padded_sums(inputs):
    """Maps share a launch with a reduction, whose last group has idle teams."""
    sums = ops.Reduce("sum", (3,))(inputs.normal((17, 4, 3, 17)))
    return [views.Pad(((0, 1), (0, 3), (0, 3)))(sums, inputs.normal(()))]


def scatter(inputs):
    ids = inputs.indices((150,), 9)
    return [ops.Scatter("sum")(inputs.whole((9, 5)), ids, inputs.whole((150, 5)))]


def recurrence(inputs, rows=8, width=18, mix=lambda state: state):
    first, steps = inputs.normal((rows, width)), inputs.normal((3, rows, width))
    weights = inputs.normal((width, width), scale=width**-0.5)
    state, step, held = parameter(first.spec), parameter(first.spec), parameter(weights.spec)
    following = Tanh()(PRODUCT(mix(state), held) + step)
    body = Graph([state, step, held], [following, following])
    return list(scan(body, [first], [steps], [weights], 3))


def attention(inputs):
    query, key, value = (inputs.normal((1, length, 1, 8)) for length in (9, 35, 35))
    attend = ops.Attention(0.3, causal=True, has_offset=True)
    return inputs.with_gradients(attend(query, key, value, inputs.of(26, "int32")).results()[0])


def decoding(inputs):
    """One row is normalised, goes through a gated pair of products, and attends to a cache."""
    x = inputs.normal((1, 32))
    x = x / ops.Sqrt()(views.reshape(ops.Reduce("sum", (1,))(x * x), (1, 1)))
    groups = inputs.fix(inputs.of([0] * 12 + [1] * 20, "int32"))
    heads = []
    for _ in range(2):
        stored = inputs.whole((32, 12), "int8", 127), inputs.normal((2, 24)), inputs.whole((2, 24))
        heads.append(ops.QuantizedDot(24, 1)(x, *stored, groups))
    query, cache = (
        views.reshape(Tanh()(heads[0]) * heads[1], (1, 1, 3, 8)),
        inputs.normal((1, 40, 1, 8)),
    )
    attend = ops.Attention(0.3, causal=True, has_offset=True)
    return [attend(query, cache, cache, inputs.of(26, "int32")).results()[0]]


def generation(inputs, turns=3):
    """A loop of unknown length, whose state is normalised and goes through three products."""
    weights = [inputs.fix(inputs.normal((128, 128), scale=0.1)) for _ in range(3)]
    given = [inputs.of(turns > 0, "bool"), inputs.of(turns, "int32"), inputs.normal((1, 128))]
    _, left, x, *held = parameters = [parameter(each.spec) for each in (*given, *weights)]
    x = x / ops.Sqrt()(views.reshape(ops.Reduce("sum", (1,))(x * x), (1, 1)))
    for each in held:
        x = Tanh()(PRODUCT(x, each))
    loop = ops.While(Graph(parameters, [left > 1, left - 1, x]))
    return [loop(*given, *weights).results()[2]]


COOPERATIVE = [
    product,
    branches,
    reductions,
    padded_sums,
    scatter,
    recurrence,
    attention,
    decoding,
    generation,
]


def check_cooperative():
    """For a child process, since PoCL reads its build flags only once."""
    for build in COOPERATIVE:
        check(find_device("opencl"), build)
        yield build.__name__
