"""The one writer: whole or not at all, with the mode and the links as they were."""

import os
import sys
import threading

import pytest

from gingham.support.files import replace_text, replacing

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes and links")


def contents(folder):
    return {
        each.relative_to(folder).as_posix(): each.is_file() and each.read_text()
        for each in folder.rglob("*")
    }


def write_three(path, text):
    with replacing(path) as draft:
        for name in (path.name, "shard", f"only-{text}"):
            draft.with_name(name).write_text(text)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_while_writing_changes_nothing(tmp_path, error):
    replace_text(tmp_path / "a", "old")
    with pytest.raises(error), replacing(tmp_path / "a") as draft:
        draft.write_text("half")
        raise error
    assert contents(tmp_path) == {"a": "old"}


@pytest.mark.parametrize("failing", range(3))
def test_several_files_are_all_replaced_or_none(tmp_path, monkeypatch, failing):
    write_three(tmp_path / "index", "old")
    before, rename, calls = contents(tmp_path), os.replace, iter(range(9))

    def interrupted(new, old):
        if next(calls) == failing:
            raise KeyboardInterrupt
        rename(new, old)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_three(tmp_path / "index", "new")
    assert contents(tmp_path) == before
    write_three(tmp_path / "index", "new")
    assert contents(tmp_path) == dict(before, **{"index": "new", "shard": "new", "only-new": "new"})


def test_a_folder_keeps_its_other_files(tmp_path):
    for text in ("old", "new"):
        with replacing(tmp_path / "preset") as draft:
            (draft / "assets").mkdir(parents=True)
            (draft / "assets/words").write_text(text)
            (draft / text).write_text(text)
    expected = {"assets": False, "assets/words": "new", "old": "old", "new": "new"}
    assert contents(tmp_path / "preset") == expected
    with pytest.raises(IsADirectoryError, match="preset"):
        replace_text(tmp_path / "preset", "a file")
    assert contents(tmp_path / "preset") == expected


@posix
def test_links_and_modes_stay(tmp_path):
    real, link = tmp_path / "elsewhere/real", tmp_path / "link"
    link.symlink_to(real)
    write_three(link, "old")
    real.chmod(0o640)
    write_three(link, "new")
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o640)
    assert (tmp_path / "shard").read_text() == "new"  # Where a reader of the link looks for it.


@posix
def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "plain").write_text("")
    replace_text(tmp_path / "ours", "")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_read_only_file_is_refused(tmp_path, monkeypatch):
    replace_text(tmp_path / "a", "old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode stops root.
    with pytest.raises(PermissionError):
        replace_text(tmp_path / "a", "new")
    assert contents(tmp_path) == {"a": "old"}


@posix
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=replace_text, args=(pipe, "through"))
    writer.start()
    assert pipe.read_text() == "through"
    writer.join()
    assert pipe.is_fifo()
