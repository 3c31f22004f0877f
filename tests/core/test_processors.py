"""A container's quota, as each version of Linux's control groups states it."""

import pytest

from gingham.support import processors

V1 = "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n"


def write_groups(root, membership, files):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **paths}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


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
    write_groups(tmp_path, membership, files)
    assert list(processors.quotas(tmp_path)) == quotas


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a\n",
            {
                "a/memory.max": "max",
                "a/memory.current": "5",
                "memory.max": "900",
                "memory.current": "200",
            },
        ),
        (V1, {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "200"}),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, membership, files):
    assert processors.free_memory(tmp_path) > 2**20
    write_groups(tmp_path, membership, files)
    assert processors.free_memory(tmp_path) == 700


def test_the_tightest_limit_counts(monkeypatch):
    monkeypatch.setattr(processors, "allowed_processors", lambda: set(range(64)))
    monkeypatch.setattr(processors, "quotas", lambda: [8, 3])
    assert processors.processor_count() == 3
