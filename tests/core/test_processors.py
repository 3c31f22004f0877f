"""A container's quota, as each version of Linux's control groups states it."""

import pytest

from gingham import processors

V1 = "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/a\n", {"pod/a/cpu.max": "max 100000", "pod/cpu.max": "20000 100000"}, [1]),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [4]),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas_are_read_from_every_level(tmp_path, membership, files, quotas):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **paths}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(processors.quotas(tmp_path)) == quotas


def test_the_tightest_limit_counts(monkeypatch):
    monkeypatch.setattr(processors, "allowed_processors", lambda: set(range(64)))
    monkeypatch.setattr(processors, "quotas", lambda: [8, 3])
    assert processors.processor_count() == 3
