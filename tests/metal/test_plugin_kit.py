"""The conformance kit, on each kind of kernel that the plugin writes."""

from dataclasses import replace

import pytest

from gingham import ops
from gingham.testing import DeviceConformance
from gingham_metal import language
from gingham_metal.matrices import DEALT_MATRICES, SIMDGROUP_MATRICES
from metal.macs import AMD, APPLE, UNRULY, cooperative, opened, shared, trial_of
from metal.standin import Fault, machine
from opencl.graphs import attention

pytestmark = pytest.mark.usefixtures("faults")


class _OnMac(DeviceConformance):
    gpu = APPLE

    @pytest.fixture
    def device(self):
        device = shared(self.gpu)
        traits = device.traits
        yield device
        assert device.traits == traits, "A kernel made the device fall back."


class TestQuickly(_OnMac):
    quick, seeds = True, range(5)


@pytest.mark.full
class TestWithMatrices(_OnMac):
    seeds = range(5, 30)


@pytest.mark.full
class TestWithoutMatrices(_OnMac):
    gpu, quick, seeds = AMD, True, range(30, 35)


@pytest.mark.full
class TestWithoutGroups(_OnMac):
    gpu, quick, seeds = UNRULY, True, range(35, 40)


@pytest.mark.parametrize("tile", SIMDGROUP_MATRICES.tiles, ids=str)
def test_every_tile_of_matrices(tile, monkeypatch):
    def products(inputs):
        m, n, k = tile.rows + 3, tile.columns + 4, 2 * tile.depth + 1
        return [
            ops.Dot("mk", "kn", "mn")(inputs.whole((m, k)), inputs.whole((k, n))),
            ops.Dot("km", "nk", "mn")(inputs.whole((k, m)), inputs.whole((n, k))),
        ]

    device, tried = shared(APPLE), []
    monkeypatch.setattr(
        device,
        "traits",
        replace(device.traits, matrix_units=(replace(SIMDGROUP_MATRICES, tiles=(tile,)),)),
    )
    monkeypatch.setattr(device, "build", lambda d, build=device.build: tried.extend(d) or build(d))
    trial_of(products).check(device)
    assert any("simdgroup_load" in text for each in tried for text in each.kernel.routines)


@pytest.mark.full
@pytest.mark.parametrize("tile", DEALT_MATRICES.attention_tiles, ids=str)
def test_every_block_of_attention_on_matrices(tile, monkeypatch):
    device, tried = shared(APPLE), []
    units = (replace(DEALT_MATRICES, attention_tiles=(tile,)),)
    monkeypatch.setattr(device, "traits", replace(device.traits, matrix_units=units))
    monkeypatch.setattr(device, "build", lambda d, build=device.build: tried.extend(d) or build(d))
    trial_of(attention).check(device)
    texts = [text for each in tried for text in each.kernel.routines]
    assert sum("simdgroup_load" in text for text in texts) == 3


def test_idle_threads_do_not_read_what_another_group_updates():
    def step(inputs):
        weight, slopes = inputs.normal((12,)), inputs.normal((64, 12))
        inputs.update(weight, weight + ops.Reduce("sum", (0,))(slopes * weight))
        return []

    trial_of(step).check(shared(APPLE))


@pytest.mark.parametrize("barrier", ["local_barrier", "full_barrier"])
def test_the_stand_in_would_notice_templates_without_barriers(barrier, monkeypatch):
    device = opened(APPLE)
    monkeypatch.setattr(language, "MSL", replace(language.MSL, **{barrier: ""}))
    with pytest.raises(Fault, match="race"):
        try:
            trial_of(cooperative).check(device)
        finally:
            machine.raise_fault()
