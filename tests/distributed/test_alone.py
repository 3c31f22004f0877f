"""What can be shown in one process: reading the launcher, dividing a host, and the refusals."""

import sys
import types

import keras
import numpy as np
import pytest

import gingham
from gingham.core.devices import Interpreter, Traits, choice
from gingham.core.ops import Spec
from gingham.distributed import joining
from gingham.distributed.sums import Sums, buckets
from gingham.errors import DistributedError
from gingham.tensor import as_tensor


def test_a_single_process_loads_nothing_for_mpi():
    assert "mpi4py" not in sys.modules
    assert "keras_gingham.src.trainer.parallel" not in sys.modules


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 1),
        ({"PMI_SIZE": "4", "SLURM_STEP_NUM_TASKS": "2"}, 4),
        ({"OMPI_COMM_WORLD_SIZE": "3"}, 3),
        ({"PMI_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_STEP_NUM_TASKS": "1"}, 4),
        ({"SLURM_STEP_NUM_TASKS": "8"}, 8),
        ({"SLURM_NTASKS": "8"}, 1),
        ({"PMI_SIZE": "4", "GINGHAM_DISTRIBUTED": "0"}, 1),
    ],
)
def test_ranks_are_counted_from_the_launchers_environment(environment, ranks):
    assert joining.launched_ranks(environment) == ranks


def test_a_launch_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(DistributedError, match=r"one of 2 (?s:.*)pip install mpi4py"):
        joining.current_world.__wrapped__()


@pytest.mark.parametrize(
    ("cores", "threads"),
    [
        ([set(range(8))] * 3, [3, 3, 2]),
        ([{0, 1}] * 3, [1, 1, 1]),
        ([{0, 1, 2}, {3, 4, 5}], [3, 3]),
        ([{0, 1}, {2, 3}, {0, 1}], [1, 2, 1]),
    ],
)
def test_ranks_divide_the_cores_that_they_have_in_common(cores, threads):
    assert [joining.threads_for(turn, cores) for turn in range(len(cores))] == threads


@pytest.mark.parametrize(
    ("bound", "widened"),
    [
        ([{0}, {1}], [{0, 2, 3, 4}, {1, 5, 6, 7}]),
        ([{0, 4}], [set(range(8))]),
        ([{0, 1, 2}, {3, 4, 5}], None),
        ([{0}, {1}, {2}], None),
    ],
)
def test_only_open_mpis_default_binding_is_widened(bound, widened):
    assert joining.with_idle_cores(bound, set(range(8))) == (widened or bound)


@pytest.mark.parametrize(
    ("variable", "taken"), [("", [1, 2, 0, 1]), ("card", [1, 2, 0, 1]), ("card:1", [1, 1, 1, 1])]
)
def test_ranks_take_gpus_in_turn_unless_one_is_asked_for(monkeypatch, variable, taken):
    traits = [Traits("gpu", gflops=gflops) for gflops in (1, 9, 5)] + [Traits("cpu", gflops=7)]
    cards = [Interpreter(f"card:{index}", "", each) for index, each in enumerate(traits)]
    plugins = types.SimpleNamespace(devices_of={"card": cards}.get)
    monkeypatch.setattr(choice, "plugins", lambda: plugins)
    monkeypatch.setattr(choice, "_first_choice", lambda: cards[1])
    monkeypatch.setenv("GINGHAM_DEVICE", variable)
    try:
        for turn, index in enumerate(taken):
            choice.take_turn(turn)
            assert choice._default_device() is cards[index]
    finally:
        choice.take_turn(0)


def test_buckets_hold_one_dtype_and_stay_under_their_limit():
    sizes = [(10, "float32"), (4, "int32"), (0, "float32"), (6, "float16"), (99, "float32")]
    specs = [Spec((size,), dtype) for size, dtype in [*sizes, (1, "float32")]]
    expected = [("float32", [0, 3]), ("float32", [4]), ("float32", [5]), ("int32", [1])]
    assert list(buckets(specs, 64)) == expected


class Twins:
    """A world of two ranks that hold the same values."""

    def __init__(self):
        self.log = []

    def sum_in_place(self, purpose, array):
        self.log.append((purpose, array.size))
        array *= 2


def test_a_compiled_step_makes_every_sum_in_order_even_an_unused_one():
    world = Twins()
    sums = Sums(world, bucket_bytes=40)

    @gingham.jit
    def step(matrix, halves, vector):
        sums.of("unused", [vector.sum()])
        return sums.of("used", [matrix, halves, vector])

    arrays = np.ones((2, 3), "float32"), np.arange(4, dtype="float16"), np.ones(5, "float32")
    for total, array in zip(step(*map(as_tensor, arrays)), arrays, strict=True):
        np.testing.assert_array_equal(total.numpy(), 2 * array, strict=True)
    assert world.log == [("unused", 1), ("used", 10), ("used", 5)]


def test_a_sum_that_fails_leaves_the_variables_as_they_were():
    world, variable = Twins(), keras.Variable(np.ones(3, "float32"))
    world.log = None
    sums = Sums(world)

    @gingham.jit
    def step(x):
        variable.assign_add(x)
        return sums.of("failing", [x])

    with pytest.raises(AttributeError):
        step(np.ones(3, "float32"))
    np.testing.assert_array_equal(variable.numpy(), 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: keras.layers.Dense(2)(keras.Input((3,))),
        lambda model: model.predict(np.ones((2, 3))),
        lambda model: keras.distribution.distribute_tensor(keras.ops.ones(2), None),
    ],
)
def test_model_parallel_is_refused_at_its_first_use(use):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    layouts = keras.distribution.LayoutMap(keras.distribution.DataParallel().device_mesh)
    sharded = keras.distribution.ModelParallel(layout_map=layouts)
    with sharded.scope(), pytest.raises(NotImplementedError, match=r"ModelParallel.*mpiexec"):
        use(model)
    use(model)


def test_data_parallel_warns_of_devices_that_no_process_will_use():
    distribution = keras.distribution.DataParallel(devices=["gpu:0", "gpu:1"])
    with pytest.warns(UserWarning, match="given 2 devices.*mpiexec"), distribution.scope():
        assert keras.distribution.distribution() is distribution


def test_initialize_refuses_a_job_that_was_not_launched():
    with pytest.raises(DistributedError, match=r"process 0 of 1.*mpiexec"):
        keras.distribution.initialize("localhost:1", num_processes=2, process_id=1)
