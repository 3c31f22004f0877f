"""A Python environment of its own, with a home folder, that sees only the plugins it is given."""

import functools
import importlib.util
import json
import os
import subprocess
import sysconfig
import textwrap
import venv
from pathlib import Path

FAKES = Path(__file__).with_name("fakes.py")
PATIENCE_SECONDS = 600
_OURS = ("gingham", "keras_gingham", "gingham_llvm_cpu")
_HIDDEN = ("gingham", "keras_gingham", "_gingham", "tensorflow", "jax", "torch")


class Sandbox:
    """Packages are linked in from the environment that runs the tests, which is never written."""

    def __init__(self, root):
        self.root, self.home = root, root / "home"
        self.home.mkdir()
        venv.create(root / "venv", symlinks=True)
        self.python = root / "venv" / "bin" / "python"
        (self.site,) = root.glob("venv/lib/python*/site-packages")
        for folder in {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}:
            for entry in Path(folder).iterdir():
                is_wanted = entry.suffix not in (".pth", ".start") and entry.name != "__pycache__"
                if is_wanted and not entry.name.startswith(_HIDDEN):
                    (self.site / entry.name).symlink_to(entry)
        for name in _OURS:
            (self.site / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
        (self.site / FAKES.name).symlink_to(FAKES)
        self.settings = root / "settings.toml"
        self.environment = {
            "HOME": str(self.home),
            "GINGHAM_CONFIG": str(self.settings),
            "GINGHAM_CACHE_DIR": str(root / "cache"),
            "OPENBLAS_NUM_THREADS": "1",
            "PATH": os.defpath,
            "PYTHONUTF8": "1",
        }

    def add_plugin(self, name, source=None, module=None):
        """Install a module as a plugin. Without `source`, it offers the fake device `name`."""
        module = module or f"gingham_{name}"
        source = (
            f"from fakes import *\nregister_devices = offering({name!r})"
            if source is None
            else source
        )
        (self.site / f"{module}.py").write_text(textwrap.dedent(source))
        self.add_entry_point(name, module)

    def add_entry_point(self, name, module):
        metadata = self.site / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[gingham]\n{name} = {module}\n")

    def uninstall_gingham(self):
        for name in _OURS:
            (self.site / name).unlink()

    def run(self, *arguments, status=0, typed="", environment=None, **variables):
        """Run this environment's Python, and require an exit status."""
        result = subprocess.run(
            [self.python, *map(str, arguments)],
            env=(environment or self.environment) | variables,
            cwd=self.root,
            input=typed,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    gingham = functools.partialmethod(run, "-m", "gingham")

    def report(self, *arguments, **options):
        return json.loads(self.gingham(*arguments, "--json", **options).stdout)

    def default_device(self, **options):
        code = "from gingham.core.devices import current_device; print(current_device().name)"
        return self.run("-c", code, **options)
