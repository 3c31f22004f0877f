"""Each unit for half floats and bytes, against NumPy. AMX also runs as a model, anywhere."""

import functools
import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from gingham.compiler.program import walk
from gingham.core import dtypes, ops
from gingham.core.ops import views
from gingham.core.ops.elementwise import cast
from gingham.support import processors
from gingham.testing import Inputs, all_cases
from gingham.testing.generator import random_trial
from gingham_llvm_cpu import device as device_module
from gingham_llvm_cpu import native, system
from gingham_llvm_cpu.device import CpuDevice
from gingham_llvm_cpu.units import unit_for
from llvm_cpu import amx_model
from llvm_cpu.guard_pages import guarded
from llvm_cpu.test_conformance import device_for, posix

pytestmark = posix
HOST = system.host_machine()
AMX = ("AMX-BF16", "AMX-INT8")
NARROW = ("bfloat16", "int8", "uint8")
BYTES = list(itertools.product(["int8", "uint8"], repeat=2))


@functools.cache
def with_units(name):
    if name == "host":
        return CpuDevice(HOST, threads=3)
    machine = device_for("AVX512" if name == "model" else name).machine
    instructions = replace(machine.instructions, units=AMX if name == "model" else ())
    return CpuDevice(replace(machine, instructions=instructions), threads=3)


@pytest.fixture(params=["host", "model", "AVX2"])
def device(request, monkeypatch):
    if request.param == "model":
        make = native.Library
        monkeypatch.setattr(native, "Library", lambda m, text: make(m, amx_model.modelled(text)))
        monkeypatch.setattr(system, "amx_is_granted", lambda: True)
    yield with_units(request.param)
    assert not amx_model.faults and not any(amx_model.registers.config)


def run(device, trial):
    """Return the results, and the GEMMs that made them."""
    with guarded():
        executable = device.compile(trial.graph, trial.roles)
        arguments, fixed, _ = trial.roles.split([*map(device.upload, trial.arrays)])
        results = executable.bind(executable.prepare(fixed), [])(arguments)
    kernels = [step.kernel for step in walk(executable.plan.main.steps)]
    return results, [k.op for k in kernels if hasattr(getattr(k, "op", None), "unit")]


def whole(inputs, shape, dtype):
    """Sums of these are exact, so a single wrong term shows."""
    return inputs.whole(shape, dtype, 4 if dtypes.is_float(dtype) else 255)


def wide(x):
    return cast(x, "float32" if dtypes.is_float(x.dtype) else "int32")


@pytest.mark.parametrize("pair", [("bfloat16",) * 2, ("float16",) * 2, *BYTES], ids="-".join)
def test_products_are_exact_in_every_layout(device, pair):
    inputs, products, wanted = Inputs(0), [], []
    sizes = itertools.cycle([(37, 70, 131), (17, 33, 5), (70, 16, 64), (7, 130, 1700), (33, 49, 2)])
    for left, right, fixed in itertools.product(["mk", "km"], ["kn", "nk"], [False, True, False]):
        extents = dict(zip("mnk", next(sizes), strict=True))
        x, w = (
            whole(inputs, [extents[c] for c in labels], dtype)
            for labels, dtype in zip((left, right), pair, strict=True)
        )
        products.append(ops.Dot(left, right, "mn")(wide(x), wide(inputs.fix(w) if fixed else w)))
        arrays = [inputs.arrays[each].astype("float64") for each in (x, w)]
        wanted.append(np.einsum(f"{left},{right}->mn", *arrays))
    results, gemms = run(device, inputs.trial(products))
    assert [gemm.unit for gemm in gemms] == [unit_for(device.machine.instructions, *pair)] * 12
    for found, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "pair", [("bfloat16",) * 2, ("int8",) * 2, ("uint8", "int8")], ids="-".join
)
@pytest.mark.parametrize(("channels", "dilation"), [(3, 1), (5, 2), (34, 1)])
def test_convolutions_are_exact(device, pair, channels, dilation):
    inputs = Inputs(1)
    x, w = (
        whole(inputs, (2, 9, 11, channels), pair[0]),
        whole(inputs, (3, 3, channels, 20), pair[1]),
    )
    conv = ops.Conv((2, 1), ((1, 1), (2, 0)), (1, dilation), (1, 1))
    if pair[0] == "bfloat16":
        outputs = inputs.with_gradients(conv(x, w))
    else:
        outputs = [conv(wide(x), wide(inputs.fix(w)))]
    trial = inputs.trial(outputs)
    assert run(device, trial)[1]
    with guarded():
        trial.check(device)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_long_sum_in_parts(device, dtype):
    inputs = Inputs(2)
    x, y = whole(inputs, (4099, 20), dtype), whole(inputs, (4099, 19), dtype)
    (found,), (gemm,) = run(device, inputs.trial([ops.Dot("km", "kn", "mn")(wide(x), wide(y))]))
    assert gemm.parts > 1
    np.testing.assert_array_equal(found, inputs.arrays[x].T.astype("float64") @ inputs.arrays[y])


def test_padding_spreads_no_nan(device):
    inputs = Inputs(3)
    x, w = np.ones((20, 34)), np.ones((34, 40))
    x[:, 33], w[33], x[3, 32], w[32, 5] = np.nan, np.nan, np.inf, np.inf
    left = views.box(inputs.of(x, "bfloat16"), (0, 0), (20, 33))
    right = views.box(inputs.of(w, "bfloat16"), (0, 0), (33, 40))
    (found,), _ = run(device, inputs.trial([ops.Dot("mk", "kn", "mn")(left, right)]))
    np.testing.assert_array_equal(found.astype("float64"), x[:, :33] @ w[:33])


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize(("queries", "keys", "depth"), [(70, 300, 40), (33, 5, 7)])
def test_attention_and_its_gradients(device, dtype, queries, keys, depth):
    inputs = Inputs(4)
    query = inputs.normal((1, queries, 2, depth), dtype)
    key, value = (inputs.normal((1, keys, 1, n), dtype) for n in (depth, depth + 3))
    attention = ops.Attention(0.2, causal=keys > 5, biased=True)
    output = attention(query, key, value, inputs.normal((1, 2, queries, keys))).results()[0]
    with guarded():
        inputs.trial(inputs.with_gradients(output)).check(device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_free_memory_decides_packing_but_not_the_bits(dtype, monkeypatch):
    inputs = Inputs(5)
    x, w = inputs.normal((100, 3000), dtype), inputs.fix(inputs.normal((3000, 300), dtype))
    trial, answers = inputs.trial([ops.Dot("mk", "kn", "mn")(wide(x), wide(w))]), []
    for free in (processors.free_memory(), w.spec.nbytes):
        monkeypatch.setattr(device_module, "free_memory", lambda free=free: free)
        (found,), (gemm,) = run(with_units("host"), trial)
        answers.append((gemm.is_packed, found.tobytes()))
    assert answers == [(True, answers[0][1]), (False, answers[0][1])]


@pytest.mark.parametrize(
    ("cpu", "listed", "granted", "names"),
    [
        ("znver4", "avx512bf16 avx512vnni", True, ["AVX512-BF16", "VNNI"]),
        ("cooperlake", "avx512bf16 avx512vnni", True, ["float32 vectors", "VNNI"]),
        ("sapphirerapids", "avx512bf16 avx512vnni amx-bf16 amx-int8", True, [*AMX]),
        (
            "sapphirerapids",
            "avx512bf16 avx512vnni amx-bf16 amx-int8",
            False,
            ["float32 vectors", "VNNI"],
        ),
        ("skylake-avx512", "", True, ["float32 vectors", "int16 vectors"]),
        ("neoverse-v2", "bf16 i8mm dotprod", True, ["BFMMLA", "I8MM"]),
        ("apple-m2", "bf16 i8mm dotprod", True, ["float32 vectors", "SDOT"]),
    ],
)
def test_the_fastest_unit_that_is_allowed_is_chosen(cpu, listed, granted, names, monkeypatch):
    monkeypatch.setattr(system, "amx_is_granted", lambda: granted)
    is_arm = "dotprod" in listed
    features = listed.split() + [f"avx512{part}" for part in ("f", "bw", "dq", "vl") if not is_arm]
    triple = "aarch64-unknown-linux-gnu" if is_arm else "x86_64-unknown-linux-gnu"
    instructions = system.machine_for(triple, cpu, dict.fromkeys(features, True)).instructions
    assert [unit_for(instructions, dtype).name for dtype in ("bfloat16", "int8")] == names
    assert unit_for(instructions, "float32").factors == ("float32", "float32")


def multiplies_narrow(trial):
    kinds = ops.Dot | ops.Conv | ops.QuantizedDot | ops.Attention
    products = [node for node in trial.graph.nodes if isinstance(node.op, kinds)]
    return any(product.inputs[0].dtype in NARROW for product in products)


@pytest.mark.full
@pytest.mark.parametrize("device", ["host", "model"], indirect=True)
def test_the_kit_and_random_graphs_of_narrow_dtypes(device):
    graphs = (
        random_trial(seed, (*NARROW, "bool", "int32", "uint32", "float32")) for seed in range(400)
    )
    trials = [
        *filter(multiplies_narrow, itertools.chain((case.trial() for case in all_cases()), graphs))
    ]
    assert len(trials) > 40
    for trial in trials:
        trial.check(device)


def test_packed_filters_are_summed_in_the_order_of_the_image():
    inputs = Inputs(6)
    x, w = whole(inputs, (1, 6, 6, 32), "uint8"), inputs.fix(whole(inputs, (40, 32, 3, 3), "int8"))
    conv = ops.Conv((1, 1), ((0, 0), (0, 0)), (1, 1), (1, 1))
    trial = inputs.trial([conv(wide(x), wide(views.transpose(w, (2, 3, 1, 0))))])
    trial.check(with_units("host"))
    _, (gemm,) = run(with_units("host"), trial)
    assert gemm.depth[-1].left == 1 or not gemm.is_packed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for AMX")
@pytest.mark.parametrize("stack", ["small", "none"])
def test_the_hosts_unit_under_signals_threads_and_forks(stack):
    """Linux refuses AMX to a process with a small stack for signals."""
    program = """
import ctypes, os, signal, sys, concurrent.futures, ml_dtypes, numpy as np, gingham
from gingham_llvm_cpu import system
if sys.argv[1] == "small":
    stack = ctypes.create_string_buffer(10_000)
    fields = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
    assert ctypes.CDLL(None).sigaltstack(fields, None) == 0
gingham.use("llvm_cpu")
x = np.random.default_rng(0).integers(-1, 2, (256, 256)).astype("float32")
square, halves, wanted = gingham.jit(lambda x: x @ x.T), x.astype(ml_dtypes.bfloat16), x @ x.T
def is_right(_):
    return all((square(halves).numpy() == wanted).all() for _ in range(20))
assert is_right(0)
if "AMX-BF16" in system.host_machine().instructions.units:
    assert system.amx_is_granted() == (sys.argv[1] == "none")
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
with concurrent.futures.ThreadPoolExecutor(3) as threads:
    assert is_right(0) and all(threads.map(is_right, range(3)))
signal.setitimer(signal.ITIMER_REAL, 0)
if not (child := os.fork()):
    os._exit(not is_right(0))
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program, stack], check=True)
