"""What a device gets of a composite: a kernel if it claims it, and otherwise primitives."""

from dataclasses import replace

import numpy as np
import pytest
from keras import ops as keras_ops

import gingham
from gingham import plugin
from gingham.core.devices import using
from gingham.core.devices.discovery import Plugins
from gingham.plugin import ops
from gingham.plugin.compiler import CompositeKernel, Launch, Loop, Target, plan, walk
from gingham.testing import all_cases
from gingham_llvm_cpu.device import CpuDevice, CpuTarget
from gingham_llvm_cpu.executable import CpuExecutable


class Claiming(Target):
    def claims(self, kernel):
        return kernel.op.name.startswith("attention") and kernel.inputs[0].dtype == "float32"


def planned(function, x, target=Claiming):
    traced = gingham.jit(function).compiled_for(x).traced
    return plan(traced.graph, traced.roles, target(plugin.find_device("numpy"))).main


def attend(packed):
    query, key, value = (packed[i].transpose(0, 2, 1, 3) for i in range(3))
    return keras_ops.dot_product_attention(query, key, value, is_causal=True)


def claimed(steps):
    kernels = [step.kernel for step in walk(steps) if isinstance(step, Launch)]
    return [kernel for kernel in kernels if isinstance(kernel, CompositeKernel)]


def test_a_claimed_composite_reads_its_views_in_place():
    steps = planned(attend, np.zeros((3, 2, 4, 10, 8), "float32")).steps
    (step,) = [step for step in steps if claimed([step])]
    assert [(x.offset, x.strides) for x in step.kernel.inputs] == [
        (offset, (320, 8, 80, 1)) for offset in (0, 640, 1280)
    ]
    assert len(step.places) == 3 + len(step.kernel.results) == 6


def test_a_gradient_shares_the_attention_that_it_is_of():
    both = gingham.value_and_grad(lambda x: keras_ops.sum(attend(x) ** 2))
    kernels = claimed(planned(both, np.zeros((3, 2, 4, 10, 8), "float32")).steps)
    assert [type(kernel.op) for kernel in kernels] == [ops.Attention, ops.AttentionGradient]


def test_a_composite_is_declined_by_dtype():
    assert not claimed(planned(attend, np.zeros((3, 2, 4, 10, 8), "float16")).steps)


def test_attention_and_its_gradient_are_claimed_inside_loops():
    def loss(xs):
        return keras_ops.map(attend, xs) ** 2

    steps = planned(gingham.grad(loss), np.zeros((5, 3, 2, 4, 10, 8), "float32")).steps
    forward, backward = (claimed(step.body) for step in steps if isinstance(step, Loop))
    assert type(forward[0].op) is ops.Attention and type(backward[-1].op) is ops.AttentionGradient


def test_declined_attention_takes_memory_linear_in_its_length():
    def memory(length):
        x = np.zeros((3, 1, 1, length, 32), "float32")
        return planned(gingham.grad(attend), x, Target).arena_bytes

    assert memory(32_768) < 60e6 and memory(131_072) < 4.1 * memory(32_768)


class DecliningTarget(CpuTarget):
    def lower(self, node, is_invariant):
        return None if isinstance(node.op, ops.Composite) else super().lower(node, is_invariant)


class Declining(CpuDevice):
    def compile(self, graph, roles):
        target = DecliningTarget(self)
        target.costs = replace(self.costs, most_scores=1)
        return CpuExecutable(self, plan(graph, roles, target))


@pytest.mark.parametrize(
    "name", ["causal/float32", "masked/float32", "dropout", "biased", "extreme"]
)
def test_attention_in_blocks_of_queries(name):
    (case,) = [case for case in all_cases() if case.name.startswith(f"composite/attention/{name}")]
    case.check(Declining.for_host())


class FirstVersion(plugin.Interpreter):
    """A device from before there were composites, which knows nothing but the primitives."""

    def compile(self, graph, roles):
        self.require_primitives(graph)
        return super().compile(graph, roles)

    def require_primitives(self, graph):
        for node in graph.nodes:
            if isinstance(node.op, ops.Composite):
                raise self.refuse(node)
            for body in getattr(node.op, "graphs", ()):
                self.require_primitives(body)


@pytest.mark.parametrize(
    "name", ["in_a_loop", "attention/biased", "rows/float32", "entropy/float32"]
)
def test_a_first_version_device_gets_primitives(name):
    (case,) = [
        case for case in all_cases() if case.name.startswith("composite") and name in case.name
    ]
    case.check(FirstVersion("first", "", plugin.Traits()))


@pytest.mark.parametrize(
    "make", [CpuDevice.for_host, lambda: plugin.Interpreter("first", "", plugin.Traits())]
)
def test_a_handwritten_kernel_may_decline_a_shape(make):
    device, taken = make(), []

    def kernel(device, node, x):
        taken.append(x.shape)
        return node.op.reference(x)

    class Plugin:
        @staticmethod
        @plugin.hookimpl
        def register_kernels(register):
            register(ops.Softmax, "first", kernel, accepts=lambda node: node.shape[-1] % 8 == 0)

    loaded = Plugins()
    loaded.add("selective", Plugin)
    device.kernels = loaded._kernels["first"]
    with using(device):
        for width in (8, 9):
            found = gingham.jit(keras_ops.softmax)(np.zeros((2, width), "float32"))
            np.testing.assert_allclose(found, 1 / width, rtol=1e-6)
    assert taken == [(2, 8)]
