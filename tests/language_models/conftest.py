import pytest

from language_models import tiny


@pytest.fixture(scope="session")
def preset(tmp_path_factory):
    return tiny.publish(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="session")
def model(preset):
    """For tests that change nothing in it."""
    return tiny.load(preset)
