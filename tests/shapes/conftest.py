"""Counts of what a new shape should never need."""

from collections import Counter

import pytest

from gingham.compiler import planning
from gingham.transforms.jit import Jitted


@pytest.fixture
def work(monkeypatch):
    """How often Python has been traced, and how often the passes have run."""
    counts = Counter()

    def count(owner, name, key):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([key]) or real(*a, **k))

    count(Jitted, "_trace_once", "traces")
    count(planning, "lower", "passes")
    return counts
