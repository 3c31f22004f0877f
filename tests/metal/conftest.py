import platform

import pytest

# The stand-in's fibers and libraries are written for one platform.
if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
    collect_ignore_glob = ["test_standin_*.py", "test_plugin_*.py"]


@pytest.fixture
def faults():
    """Raise whatever went wrong in a launch that the test never looked at."""
    from metal.standin import machine

    yield
    machine.launches_to_lose, machine.failures, machine.launch_seconds = 0, [], 1e-5
    machine.raise_fault()


@pytest.fixture(params=["metal", "metalcompute"])
def family(request):
    """Each binding, by the name of its devices."""
    return request.param


@pytest.fixture
def metalcompute():
    from metal.standin import simulate

    with simulate() as module:
        yield module


@pytest.fixture
def device(metalcompute):
    return metalcompute.Device()
