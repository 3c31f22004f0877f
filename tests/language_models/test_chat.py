"""`gingham chat`, `gingham install`, and the example that ends in a chat."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import gingham
from gingham.cli import app, output
from keras_gingham import stream
from keras_gingham.src.hub.cache import Cache
from language_models import tiny

EXAMPLE = Path(__file__).parents[2] / "examples/fine_tune.py"


@pytest.fixture
def chat():
    def run(*arguments, lines="", status=0):
        arguments = ["chat", "--max-new-tokens", "9", *map(str, arguments)]
        result = CliRunner().invoke(app, arguments, input=lines, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    yield run
    gingham.use(None)


def conversation(model, questions, messages=(), length=9):
    """Return what a chat should print."""
    messages, printed = [*messages], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = "".join(stream(model, messages, length))
        messages.append({"role": "assistant", "content": answer})
        printed += output.text(answer).plain + "\n"
    return printed


def test_a_chat_remembers_its_turns_and_survives_a_bad_line(chat, model, preset):
    result = chat(preset, lines=b"\xef\xbb\xbfthe cat\r\n\n\xff\na cafe")
    assert result.stdout == conversation(model, ["the cat", "a cafe"])
    assert len(re.findall(r"9 tokens, the first in .* tokens/s, cut short", result.stderr)) == 2
    assert "bytes that are not text" in result.stderr


def test_ctrl_c_ends_one_answer(chat, model, preset, monkeypatch):
    expected, read = conversation(model, ["a cafe"]), Cache.read

    def interrupted(*arguments):
        monkeypatch.setattr(Cache, "read", read)
        read(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Cache, "read", interrupted)
    result = chat(preset, lines="the cat\na cafe\n")
    assert "interrupted" in result.stderr and result.stdout == "\n" + expected


def test_the_earliest_turns_give_way(chat, tmp_path):
    preset = tiny.publish(tmp_path, max_position_embeddings=64)
    result = chat(preset, lines="0123456789\n" * 3 + "0" * 64)
    assert "forgotten the earliest turns" in result.stderr and "Shorten it" in result.stderr
    assert result.stderr.count("tokens/s") == 3


def test_a_quantized_model_is_saved(chat, preset, tmp_path):
    chat(preset, "--quantize", "int4", "--save", tmp_path)
    assert "in int4 already" in chat(tmp_path, "--quantize", "int8", status=1).stderr


def test_what_is_missing_is_named(chat, monkeypatch):
    assert "Could not load nowhere" in chat("nowhere", status=1).stderr
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    assert "gingham install keras-hub" in chat("nowhere", status=1).stderr


def test_an_install_that_fails_says_why(monkeypatch):
    monkeypatch.setenv("PIP_REQUIREMENT", "missing.txt")
    result = CliRunner().invoke(app, ["install", "keras-hub"])
    assert result.exit_code == 1 and "missing.txt" in result.stderr


@pytest.mark.full
def test_the_example_fine_tunes_saves_and_chats_in_a_new_process(preset, tmp_path):
    command = [sys.executable, EXAMPLE, "--preset", preset, "--epochs", "3", "--save", tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    first, *_, last = map(float, re.findall(r" loss: ([\d.]+)", printed))
    assert last < first
    tuned, plain = tiny.load(tmp_path), tiny.load(preset)
    plain.backbone.quantize("int4", verbose=False)
    system = [{"role": "system", "content": "You work at the Loom Cafe."}]
    questions = ["Where is the cafe?", "What is your cat's name?"]
    assert printed.endswith(conversation(tuned, questions, system, 48))
    assert not printed.endswith(conversation(plain, questions, system, 48))
