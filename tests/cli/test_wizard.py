"""`gingham setup`, as a person and as a script use it."""

import os
import re
import select
import subprocess
import sys
import tomllib

import pytest

from cli.sandbox import PATIENCE_SECONDS

termios = pytest.importorskip("termios")

SAVED = 'version = 1\ndevice = "elsewhere"  # Mine.\n'
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """The wizard on a pseudo-terminal of 80 columns."""

    def __init__(self, sandbox):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        self._process = subprocess.Popen(
            [sys.executable, "-Sc", _TAKE_TERMINAL, sandbox.python, "-m", "gingham", "setup"],
            env=sandbox.environment | {"TERM": "xterm"},
            stdin=slave,
        )
        os.close(slave)
        self.raw, self._seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    @property
    def text(self):
        return _ESCAPES.sub("", self.raw.decode(errors="replace"))

    def _read(self):
        assert select.select([self._master], [], [], PATIENCE_SECONDS)[0], self.text
        try:
            chunk = os.read(self._master, 4096)
        except OSError:  # How Linux says that the other end is closed.
            return False
        self.raw += chunk
        return bool(chunk)

    def answer(self, question, keys):
        while not (found := re.compile(re.escape(question) + ".*: ").search(self.text, self._seen)):
            assert self._read(), self.text
        self._seen = found.end()
        os.write(self._master, keys.encode())

    def finish(self):
        while self._read():
            pass
        return self._process.wait()


def saved(sandbox):
    return tomllib.loads(sandbox.settings.read_text())


def test_a_person_cannot_end_up_with_a_device_that_is_wrong_or_crashes(sandbox):
    for name in ("crashing", "sound", "wrong"):
        sandbox.add_plugin(name)
    with Terminal(sandbox) as terminal:
        terminal.answer("Which device?", "wrong:0\n")
        terminal.answer("Which device?", "1\n")
        terminal.answer("Which device?", "what\n")
        terminal.answer("Which device?", "\n")
        terminal.answer("default for Keras", "\n")
        assert terminal.finish() == 0
    text = terminal.text
    assert re.search(r"crashing:0.*FAILED reduction", text) and "Segmentation" in text
    assert re.search(r"wrong:0.*FAILED contraction", text)
    assert re.search(r"sound:0 .*A \[bold\]sound\[/\] GPU.* correct,", text)
    assert "wrong:0 failed its check" in text and "crashing:0 failed its check" in text
    assert "Checking sound:0" in text and "Drivers print" not in text
    assert "pip install" in text
    assert saved(sandbox) == {"version": 1, "device": "sound:0"}
    assert not list(sandbox.site.glob("*.pth"))


def test_consent_writes_the_hook_whose_path_was_shown(sandbox):
    with Terminal(sandbox) as terminal:
        terminal.answer("Which device?", " NumPy \n")
        terminal.answer("default for Keras", "y\n")
        assert terminal.finish() == 0
    (hook,) = sandbox.site.glob("*.pth")
    assert str(hook) in terminal.text
    assert hook.with_suffix(".start").read_text() == f"{hook.stem}:install\n"


@pytest.mark.parametrize(("key", "status"), [("\x03", 130), ("\x04", 1)], ids=["ctrl-c", "ctrl-d"])
def test_leaving_at_the_last_question_changes_nothing(sandbox, key, status):
    sandbox.settings.write_text(SAVED)
    with Terminal(sandbox) as terminal:
        terminal.answer("Which device?", "\n")
        terminal.answer("default for Keras", key)
        assert terminal.finish() == status
    assert "othing was changed" in terminal.text and "Traceback" not in terminal.text
    assert sandbox.settings.read_text() == SAVED
    assert not list(sandbox.site.glob("*.pth"))


def test_closed_input_changes_nothing_and_a_log_has_no_spinner(sandbox):
    result = sandbox.gingham("setup", status=1)
    assert "--yes" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr and "Checking" not in result.stderr
    assert not sandbox.settings.exists()


@pytest.mark.full
def test_the_measured_time_decides_and_a_report_saves_nothing(sandbox):
    sandbox.add_plugin("fastmath")
    sandbox.add_plugin("slow")
    sandbox.add_plugin("sound")
    report = sandbox.report("setup")
    rows = {row["name"]: row for row in report["devices"]}
    assert rows["fastmath:0"]["passed"] == ["contraction", "reduction"]
    assert rows["fastmath:0"]["failure"].startswith("NaN handling")
    fastest = min(["slow:0", "sound:0"], key=lambda name: rows[name]["step_seconds"])
    assert report["recommended"] == fastest
    assert not sandbox.settings.exists()


def test_a_script_names_its_device(sandbox):
    sandbox.add_plugin("sound")
    sandbox.add_plugin("wrong")
    sandbox.settings.write_text(SAVED)
    assert (
        "nothing was saved"
        in sandbox.report("setup", "--device", "wrong", "--yes", status=1)["error"]
    )
    assert "sound:0, wrong:0" in sandbox.gingham("setup", "--device", "x", "-y", status=1).stderr
    assert sandbox.settings.read_text() == SAVED
    report = sandbox.report("setup", "--device", "sound", "--yes")
    assert (report["saved"], report["keras_default"]) == ("sound:0", False)
    assert sandbox.settings.read_text() == SAVED.replace("elsewhere", "sound:0")


def test_a_newer_format_is_refused_and_kept(sandbox):
    newer = "version = 2\n[devices]\nfirst = 'x'\n"
    sandbox.settings.write_text(newer)
    assert "Upgrade gingham" in sandbox.gingham("setup", "--yes", status=1).stderr
    assert sandbox.settings.read_text() == newer


@pytest.mark.full
def test_a_plain_python_follows_setup_until_the_undo_or_an_uninstall(sandbox):
    sandbox.add_plugin("sound")
    (sandbox.root / "train.py").write_text(
        "import os, keras, numpy\n"
        "model = keras.Sequential([keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(numpy.ones((4, 2)), numpy.ones(4), verbose=0)\n"
        "print(keras.backend.backend(), os.environ.get('KERAS_BACKEND'))\n"
    )
    bare = {"environment": {"HOME": str(sandbox.home)}}

    def failure(**variables):  # The sandbox has no other backend, so Keras names the one it wants.
        return sandbox.run("train.py", status=1, **bare, **variables).stderr.splitlines()[-1]

    before = failure()
    assert "tensorflow" in before
    keras_json = (sandbox.home / ".keras" / "keras.json").read_text()
    files = set(sandbox.site.iterdir())
    setup = ("setup", "--device", "sound", "--yes", "--keras-default")

    sandbox.gingham(*setup, **bare)
    (sandbox.home / "compiles").unlink()
    assert sandbox.run("train.py", **bare).stdout.splitlines()[-1] == "gingham None"
    assert "sound:0" in (sandbox.home / "compiles").read_text()
    assert "jax" in failure(KERAS_BACKEND="jax")
    assert "KERAS" not in sandbox.run("-c", "import os; print(os.environ)", **bare).stdout

    assert sandbox.report("setup", "--undo", **bare)["saved"] is None
    assert failure() == before
    assert {path.name for path in set(sandbox.site.iterdir()) - files} <= {"__pycache__"}

    sandbox.gingham(*setup, **bare)
    sandbox.uninstall_gingham()
    assert failure() == before
    assert (sandbox.home / ".keras" / "keras.json").read_text() == keras_json
