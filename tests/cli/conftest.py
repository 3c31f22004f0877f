import json
import os

import pytest
from typer.testing import CliRunner

import gingham
from cli.sandbox import Sandbox
from gingham.cli import app, trials
from gingham.core.devices.isolation import Account


@pytest.fixture
def sandbox(tmp_path):
    if os.name != "posix":
        pytest.skip("A sandbox is made of symbolic links.")
    return Sandbox(tmp_path)


def in_this_process(generator, *arguments, watch, seconds):
    items = []
    for item in generator(*arguments):
        items.append(item)
        watch(item)
    return Account(items, None)


@pytest.fixture
def command(monkeypatch):
    """Run a command in this process, with its trials. With --json, give the report."""
    monkeypatch.setattr(trials, "isolated", in_this_process)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    yield run
    gingham.use(None)
