"""One table and one set of pipelines, for every size of a plan's open extents."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from gingham.core.ops import Spec
from gingham.plugin.gpu import Copier
from gingham.plugin.kernel import select
from opencl.open_plans import IN_HALVES, OPEN, check_open, long_sums, open_plan
from vulkan.adapters import as_card, opened


@pytest.mark.parametrize("build", OPEN)
def test_one_plan_is_right_at_sizes_that_it_never_saw(build):
    check_open(as_card(), build, *OPEN[build])


@pytest.mark.full
@pytest.mark.parametrize("build", IN_HALVES)
def test_half_floats_on_the_matrix_unit(with_matrices, build):
    check_open(with_matrices, partial(build, dtype="float16"), *OPEN[build])


class _PlainCopier(Copier):
    """It has the meaning of NVIDIA's asynchronous copies, but is done at once."""

    def __init__(self):
        self.copies = 0

    def copy(self, code, target, source, is_inside):
        self.copies += 1
        code.store_words(
            target, 0, [select(is_inside, x, 0) for x in code.load_words(source, 0, 8)]
        )

    def prefetch(self, code, source):
        pass

    def commit(self, code):
        pass

    def wait(self, code, pending):
        pass


def test_an_empty_part_of_a_product_that_is_copied_in_stages_gives_zeros(with_matrices):
    unit, copier = with_matrices.effective_traits().matrix_units[0], _PlainCopier()
    unit = replace(unit, copier=copier, tiles=tuple([x._replace(stages=2) for x in unit.tiles]))
    copying = with_matrices._on_trial(with_matrices.renderer.features, unit)
    check_open(copying, partial(long_sums, dtype="float16"), *OPEN[long_sums])
    assert copier.copies


def test_only_the_last_sizes_keep_their_recordings(monkeypatch):
    def doubled(inputs, length):
        return [inputs.whole((length,)) * 2]

    monkeypatch.setattr("gingham_vulkan.launcher._MOST_GRIDS", 3)
    device = opened({"group_size": 64})
    executable, _ = open_plan(device, doubled, (256,))
    bind, started = executable.binder([], []), []
    for length in [*range(50, 700, 70)] * 2:
        x = np.arange(length, dtype="float32")
        started.append((*bind(executable.at((length,)))([device.upload(x)]), x))
    for buffer, x in started:
        np.testing.assert_array_equal(device.download(buffer, Spec(x.shape, "float32")), 2 * x)
    assert len(executable._main._launcher._recordings) == 3
