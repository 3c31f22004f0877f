"""The devices `cuda:N`, on a stand-in for the driver and, where there is one, on a card."""

import gc
import multiprocessing
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import gingham
from gingham.compiler.program import Place
from gingham.core import ops
from gingham.core.devices import Roles, using
from gingham.core.devices.discovery import plugins
from gingham.core.ops import Graph, Spec, views
from gingham.core.ops.node import parameter
from gingham.errors import OutOfMemoryError
from gingham.gpu.runtime.hazards import predecessors
from gingham.plugin import DeviceError, DeviceRegistrar
from gingham.plugin.kernel import Array, Builder, statements
from gingham.testing import Case
from gingham_opencl import cuda
from gingham_opencl.cuda import api, language, launcher
from gingham_opencl.ptx.instructions import ROOM
from opencl import open_plans
from opencl.graphs import COOPERATIVE, check, generation
from opencl.libcuda import Libcuda, pretend_card
from opencl.open_plans import OPEN, check_open

SQUARE = Spec((8, 8), "float32")


@pytest.fixture
def pretend(device):
    card, library = pretend_card(device)
    return SimpleNamespace(card=card, library=library, calls=library.calls)


@pytest.fixture
def card(request):
    return plugins().named("cuda") or request.getfixturevalue("pretend").card


def rounds(x, count=6):
    """Each needs all of the last, and so a launch of its own."""
    for _ in range(count):
        x = ops.Dot("mk", "kn", "mn")(x, x) / 8
    return x


class Rounds:
    def __init__(self, card):
        x = parameter(SQUARE)
        self.card, self.executable = card, card.compile(Graph([x], [rounds(x)]), Roles())
        self.run, self.held = self.executable.bind([], []), []

    def __call__(self, value):
        """All buffers are kept, so that each run has new addresses."""
        self.held += [self.card.upload(np.full(SQUARE.shape, value, "float32"))]
        self.held += self.run(self.held[-1:])
        return self.card.download(self.held[-1], SQUARE)[0, 0]


@pytest.mark.parametrize("build", COOPERATIVE)
def test_each_template_is_right_one_by_one_and_as_a_graph(card, build):
    check(card, build)


@pytest.mark.parametrize("build", [open_plans.long_sums, open_plans.hosted])
def test_a_graph_takes_other_sizes(card, build):
    example, *others = OPEN[build]
    check_open(card, build, example, *others, *others)


def test_a_graph_follows_its_buffers(card):
    step = Rounds(card)
    assert [step(value) for value in (1, 2, 0.5, -1)] == [1, 2**64, 2**-64, 1]


def test_a_later_run_is_one_launch_and_changes_only_the_nodes_that_need_it(pretend):
    step = Rounds(pretend.card)
    step(1), step(1)
    pretend.calls.clear()
    step(1)
    counts = [pretend.calls[f"cu{x}"] for x in ("GraphLaunch", "GraphExecKernelNodeSetParams")]
    assert (counts, pretend.calls["cuLaunchKernelEx"]) == ([1, 2], 0)


def test_a_long_loop_is_cut_into_graphs_as_far_as_there_is_room(card, monkeypatch):
    monkeypatch.setattr(launcher, "_LOOP_NODES", 4)
    monkeypatch.setattr(launcher, "_MOST_NODES", 3 * launcher._OWN_NODES)
    check(card, lambda inputs: open_plans.hosted(inputs, 9, 16))


@pytest.mark.parametrize("most_cycles", [1, 1e12])
@pytest.mark.parametrize("turns", [0, 1, 2, 7])
def test_a_while_loop_takes_all_its_turns_and_no_more(card, monkeypatch, turns, most_cycles):
    costs = replace(card.traits.costs, most_cycles=most_cycles)
    monkeypatch.setattr(card, "traits", replace(card.traits, costs=costs))
    check(card, lambda inputs: generation(inputs, turns))


def test_the_host_is_not_asked_between_a_loops_turns(pretend):
    trial = Case("long", lambda inputs: generation(inputs, 20)).trial()
    executable = trial.compiled(card := pretend.card)
    arguments, fixed, _ = trial.roles.split([card.upload(each) for each in trial.arrays])
    pretend.calls.clear()
    executable.bind(executable.prepare(fixed), [])(arguments)
    assert 0 < pretend.calls["cuMemcpyDtoHAsync"] <= 3


def test_any_thread_may_use_it(card):
    with ThreadPoolExecutor(4) as pool:
        step = pool.submit(Rounds, card).result()

        def apart(value):
            (result,) = step.run([card.upload(np.full(SQUARE.shape, value, "float32"))])
            return card.download(result, SQUARE)[0, 0]

        assert list(pool.map(apart, [1, 2, 0.5] * 4)) == [1, 2**64, 2**-64] * 4


def test_another_librarys_context_stays_current(pretend):
    pretend.library.contexts.append("theirs")
    assert Rounds(pretend.card)(1) == 1
    assert pretend.library.contexts == ["theirs"]


def test_each_kernel_is_timed(card):
    steps = Rounds(card).executable.profile([card.upload(np.ones((8, 8), "float32"))], [], [])
    assert len(steps) == 6 and all(step.seconds > 0 for step in steps)


@pytest.mark.parametrize("size", [0, 1, 2**16, 2**16 + 1, 2**21, 3 * 2**20 + 5, 2**26 + 2**21 + 70])
def test_an_array_of_any_size_may_change_as_soon_as_it_is_uploaded(card, size):
    array = np.random.default_rng(0).integers(0, 256, size, "uint8")
    before, buffer = array.copy(), card.upload(array)
    array[:] = 0
    spec = Spec((size,), "uint8")
    np.testing.assert_array_equal(card.download(card.copy(buffer, spec), spec), before)


@pytest.mark.parametrize("route", ["card", "device"])
def test_a_pinned_array_is_not_copied_and_may_change_after_each_call(request, monkeypatch, route):
    with using(device := request.getfixturevalue(route)):
        batches, results = gingham.pinned(np.zeros((2, 2**16), "float32")), []
        step = gingham.jit(lambda x: x.min())
        monkeypatch.setattr(device.session(), "send", None)
        for value in range(4):
            batches[1] = value
            results.append(step(batches[1]))
        assert list(map(float, results)) == [0, 1, 2, 3]


@pytest.mark.parametrize("values", [[], 3, [[1.5, 2]], ["a", None], np.eye(3)[:, ::2]])
def test_anything_can_be_pinned(card, values):
    with using(card):
        np.testing.assert_array_equal(gingham.pinned(values), np.asarray(values), strict=True)


def test_a_dropped_program_leaves_nothing_on_the_card(pretend):
    step = Rounds(pretend.card)
    step(1), step(1)
    del step
    gc.collect()
    pretend.card.session().tidy()
    calls = pretend.calls
    assert calls["cuModuleUnload"] == calls["cuModuleLoadDataEx"] > 0
    assert calls["cuGraphExecDestroy"] == calls["cuGraphDestroy"] == 1


def test_with_no_room_for_a_graph_its_launches_go_one_by_one(pretend):
    pretend.library.failures["cuGraphInstantiateWithFlags"] = api.OUT_OF_MEMORY
    step = Rounds(pretend.card)
    assert [step(1) for _ in range(3)] == [1, 1, 1] and not pretend.calls["cuGraphLaunch"]


def test_idle_memory_is_freed_before_there_is_said_to_be_none(pretend):
    pretend.library.room = 3 * 2**20
    pretend.card.allocate(2**19)
    held = pretend.card.allocate(3 * 2**20)
    with pytest.raises(OutOfMemoryError, match="cuda:0"):
        pretend.card.allocate(held.memory.size)


@pytest.mark.parametrize(
    ("routine", "status", "words"),
    [
        ("cuLaunchKernelEx", 1, "driver of cuda:0 failed: cuLaunchKernelEx.*as the test asked"),
        ("cuStreamSynchronize", 702, "cuda:0 is lost until this process starts again"),
    ],
)
def test_a_failure_names_the_device_and_the_cause(pretend, routine, status, words):
    pretend.library.failures[routine] = status
    with pytest.raises(DeviceError, match=words):
        Rounds(pretend.card)(1)


def test_a_failed_build_quotes_the_assembler(pretend):
    pretend.library.complaint = b"error: no such instruction"
    with pytest.raises(DeviceError, match=r"(?s)cuda:0 could not build.*no such instruction"):
        Rounds(pretend.card)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("route", ["card", "device"], ids=["cuda", "opencl"])
def test_use_after_a_fork_fails_at_once(route, request):
    def child():
        with pytest.raises(DeviceError, match=r"after a fork.*spawn"):
            device.upload(np.zeros(1))

    device = request.getfixturevalue(route)
    device.synchronize()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def offered():
    cuda.register_devices(register := DeviceRegistrar())
    return register.devices, [f"{item.reason}. {item.fix}" for item in register.left_out]


def test_a_machine_without_the_driver_hears_nothing(monkeypatch):
    monkeypatch.setattr(api, "LIBRARY", "no-such-library")
    assert offered() == ([], [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 12020}, "Install version 550"),
        ({"failures": {"cuInit": 999}}, "does not start: cuInit failed with error 999"),
        ({}, "needs NVIDIA's OpenCL compiler"),
    ],
)
def test_a_driver_that_cannot_serve_says_why(device, monkeypatch, changes, words):
    vars(library := Libcuda(device.handle)).update(changes)
    monkeypatch.setattr(api, "load", lambda: api.Api(library, library))
    monkeypatch.setattr("gingham_opencl.nvidia.drives", lambda handle: False)
    devices, (reason,) = offered()
    assert not devices and words in reason


def test_a_wish_for_room_moves_into_its_own_kernels_head():
    plain, wishing = ".entry a() .reqntid 64 { }", f".entry b() .reqntid 128 {{ {ROOM}3\n}}"
    made = language.for_the_driver((plain + wishing + plain).encode()).decode()
    assert made == plain + wishing.replace(".reqntid", ".minnctapersm 3\n.reqntid") + plain


def test_the_ptx_is_made_ready_to_run():
    for target, named in (b"sm_86", b"sm_86"), (b"sm_90", b"sm_90a"):
        assert language.for_the_driver(b".target " + target) == b".target " + named
    given = b".target sm_90, mode\n{ exit; // For OpenCL only.\n.target sm_90a\nld.global.nc.u32 }"
    assert (
        language.for_the_driver(given).split() == b".target sm_90a, mode { ld.global.u32 }".split()
    )


def test_the_wait_comes_after_fixed_weights_and_before_all_else_on_every_path():
    weights, x = (Array(name, "float32", "global", is_fixed=name == "w") for name in "wx")
    code, wait = Builder([weights, x]), statements.Intrinsic("wait", ())
    code.load(weights, 0)
    with code.when(code.thread < 3):
        code.store(x, 0, code.load(weights, 1))
    with code.loop(0, 2):
        code.store(x, 0, code.load(x, 1) + code.load(weights, 2))
    first, branch, second, loop = language.with_wait(code.body, wait)
    assert [first, second, loop] == [code.body[0], wait, code.body[2]]
    assert [each is wait for each in branch.body] == [False, True, False]


def test_only_weights_that_no_step_writes_are_read_early(pretend, monkeypatch):
    def layer(inputs):
        x, weights = inputs.normal((1, 128)), inputs.normal((128, 128))
        y = ops.Dot("mk", "kn", "mn")(x, weights)
        if is_trained:
            inputs.update(weights, weights + views.broadcast(y, (128, 128)))
        return [y]

    texts, build = [], pretend.card.build
    monkeypatch.setattr(
        pretend.card, "build", lambda x: texts.append(x[0].kernel.routines[0]) or build(x)
    )
    for is_trained in (False, True):
        check(pretend.card, layer)
        held_back = re.search(r"griddepcontrol.wait.*", texts[-1])[0]
        assert ("(p1)" in held_back) == is_trained


def launch(reads=(), writes=()):
    uses = [(each, False) for each in reads] + [(each, True) for each in writes]
    places = [(Place(0, span=x) if isinstance(x, tuple) else Place(x), how) for x, how in uses]
    return SimpleNamespace(accesses=places)


def test_launches_wait_only_for_those_that_share_written_memory():
    launches = [
        launch([1], [(0, 8)]),
        launch([(0, 8), 1], [(8, 16)]),
        launch([(0, 8)], [2]),
        launch([(8, 16)], [(0, 4)]),  # Its memory was the first's, which two others read.
        launch([], [(16, 20)]),
        launch([(0, 4)], [1]),
        launch([0]),  # All of the arena.
    ]
    assert predecessors(launches) == [[], [0], [0], [1, 2], [], [3], [3, 4]]


def test_every_conflict_is_ordered():
    random = np.random.default_rng(0)
    spans = [(a, a + n) for a, n in random.integers((0, 1), (30, 6), (240, 2)).tolist()]
    rows = [spans[start : start + 3] for start in range(0, len(spans), 3)]
    before = []
    for direct in predecessors([launch(row[1:], row[:1]) for row in rows]):
        before.append(set(direct).union(*[before[each] for each in direct]))
    for late, row in enumerate(rows):
        for early, other in enumerate(rows[:late]):
            pairs = [(row[0], each) for each in other] + [(other[0], each) for each in row]
            assert early in before[late] or not any(a < d and c < b for (a, b), (c, d) in pairs)
