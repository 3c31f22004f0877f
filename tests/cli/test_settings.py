"""The settings file, as people edit it."""

import pytest

from gingham.core.devices.settings import save_device, saved_device
from gingham.errors import SettingsError


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GINGHAM_CONFIG", str(tmp_path / "settings.toml"))
    return tmp_path / "settings.toml"


@pytest.mark.parametrize(
    "content",
    [
        b'version = 1\ndevice = "opencl:1"\n',
        b'\xef\xbb\xbfversion = 1\r\ndevice = "opencl:1"\r\n',
        b"device='opencl:1'",
        '# Café\n\n\tdevice  =  "opencl:1"  # The big one.\nversion = 1\n\n'.encode(),
    ],
)
def test_an_edited_file_is_read_and_can_be_saved_again(path, content):
    path.write_bytes(content)
    assert saved_device() == "opencl:1"
    save_device("numpy")
    assert saved_device() == "numpy"
    assert path.read_bytes().count(b"#") == content.count(b"#")
    save_device(None)
    assert saved_device() is None


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version = 1\ndevice = opencl:1\n", "line 2: .*\n.*opencl:1"),
        ("version = 1\n\ndevice = “numpy”".encode(), "line 3"),
        (b'version = 1\ndevice = "numpy', "line 2"),
        (b'device = "a"\ndevice = "b"\n', "line 2"),
        (b'# Devise\nDevise = "numpy"\n', "line 2: There is no setting 'Devise'"),
        (b'version = 1\n[gingham]\ndevice = "numpy"\n', "line 2: There is no setting 'gingham'"),
        (b'version = 1\ndevice = ["a", "b"]\n', "line 2: Expected one name"),
        (b'device = "a"\nversion = "1"\n', "line 2: Expected a whole number"),
        (b"version = 1\n# Caf\xe9\n", "line 2: this is not UTF-8"),
        ("version = 1".encode("utf-16"), "line 1: this is not UTF-8"),
        (b"version = 2\nfuture = true\n", "has version 2"),
        pytest.param(b"#" * 100_000, "too large", id="large"),
    ],
)
def test_a_bad_file_is_named_by_its_line_and_never_overwritten(path, content, words):
    path.write_bytes(content)
    with pytest.raises(SettingsError, match=words):
        saved_device()
    with pytest.raises(SettingsError, match=words):
        save_device("numpy")
    assert path.read_bytes() == content


def test_a_name_stays_text(path):
    name = 'a"\nversion = 9 # \\'
    save_device(name)
    assert saved_device() == name


def test_a_folder_is_no_settings_file(path):
    path.mkdir()
    with pytest.raises(SettingsError, match="Could not read"):
        saved_device()
