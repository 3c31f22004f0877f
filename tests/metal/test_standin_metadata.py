"""The plugin uses only what the stand-in has, and the stand-in only what PyObjC's wheels have."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import gingham_metal
from metal.standin import Metal, objc, toolchain

PLUGIN = Path(gingham_metal.__file__).parent
NAMES = {name: value for name, value in vars(Metal).items() if name.startswith("MTL")}

# PyObjC describes a class's method only if the Objective-C runtime's own signature is not enough.
# These take and give plain objects and integers, as metal-cpp shows.
FROM_THE_RUNTIME = {"new", "setLanguageVersion:", "localizedDescription"}


def test_the_plugin_uses_only_what_the_stand_in_has():
    source = ast.parse((PLUGIN / "pyobjc" / "api.py").read_text())
    attributes = [node for node in ast.walk(source) if isinstance(node, ast.Attribute)]
    of_metal = {node.attr for node in attributes if ast.unparse(node.value) == "Metal"}
    calls = [node.func for node in ast.walk(source) if isinstance(node, ast.Call)]
    called = {node.attr for node in calls if isinstance(node, ast.Attribute)} - of_metal
    selectors = {name.replace(":", "_") for _, name in objc.signatures}
    assert of_metal <= NAMES.keys()
    assert called == selectors | {"autorelease_pool", "as_buffer"}


@pytest.fixture(scope="module")
def wheels():
    """The files of the oldest PyObjC that the plugin allows."""
    recipe = tomllib.loads((PLUGIN.parent / "pyproject.toml").read_text())
    [version] = re.findall(r"pyobjc-framework-Metal>=([\d.]+)", str(recipe["project"]))
    folder = toolchain.CACHE.with_name(f"pyobjc-{version}")
    if len(list(folder.glob("*.whl"))) < 2:
        command = "pip download --quiet --no-deps --only-binary :all: --platform macosx_11_0_arm64"
        wanted = [f"pyobjc-{part}=={version}" for part in ("core", "framework-Metal")]
        subprocess.run([sys.executable, "-m", *command.split(), "-d", folder, *wanted], check=True)
    archives = [zipfile.ZipFile(path) for path in folder.glob("*.whl")]
    return {name: archive.read(name) for archive in archives for name in archive.namelist()}


@pytest.fixture(scope="module")
def metadata(wheels):
    return ast.parse(wheels["Metal/_metadata.py"])


def assigned(metadata, name):
    [value] = [
        node.value
        for node in metadata.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name
    ]
    return value


def encoded(item):
    """Write a result or an argument as the stand-in does."""
    code = (item.get("type_modifier", b"") + item.get("type", b"v")).decode()
    count = "" if item.get("c_array_of_variable_length") else item.get("c_array_length_in_arg")
    return "+" * item.get("already_retained", 0) + code + ("" if count is None else f"[{count}]")


@pytest.mark.full
@pytest.mark.parametrize(("owner", "selector"), objc.signatures)
def test_each_selector_has_the_real_signature(metadata, owner, selector):
    described = [
        ast.literal_eval(node.args[2])
        for node in ast.walk(metadata)
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == "r"
        and node.args[0].value.decode() in (owner, "NSObject")  # Which has the protocols' methods.
        and node.args[1].value.decode() == selector
    ]
    if selector in FROM_THE_RUNTIME:
        assert not described
        return
    [found] = described
    arguments = [each for _, each in sorted(found.get("arguments", {}).items())]
    signature = tuple(map(encoded, [found.get("retval", {}), *arguments]))
    assert signature == objc.signatures[owner, selector]


@pytest.mark.full
def test_each_constant_function_and_class_is_real(metadata, wheels):
    enums = dict(re.findall(r"\$(\w+)@(\d+)", assigned(metadata, "enums").value))
    functions = assigned(metadata, "functions")
    kinds = {key.value: value for key, value in zip(functions.keys, functions.values, strict=True)}
    real = b"".join(content for name, content in wheels.items() if name.startswith("Metal/"))
    for name, value in NAMES.items():
        if isinstance(value, int):
            assert int(enums[name]) == value
        elif isinstance(value, type):
            assert re.search(rb"\b%s\b" % name.encode(), real), name
        else:
            assert kinds[name].elts[0].value == b"@"  # It takes nothing, and gives an object.


@pytest.mark.full
def test_the_bridge_has_pools_and_views_of_memory(wheels):
    [bridge] = [content for name, content in wheels.items() if name.startswith("objc/_objc.")]
    assert b"class autorelease_pool:" in wheels["objc/__init__.py"]
    assert b"as_buffer(count)" in bridge
