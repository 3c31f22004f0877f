"""A compiled function follows the Python values that it reads, and no others."""

import argparse
import collections
import dataclasses
import functools
import itertools
import os
import random
import sys
import time
import types

import keras
import numpy as np
import pandas as pd
import pytest

import gingham
from gingham.core.devices import find_device, using

ONE = np.float32(1)


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with using(find_device("numpy", "the test")):
        yield


def program(text):
    """Run source as a module of the user's, which defines `f(x)`, and return its globals."""
    module = types.ModuleType("users_program")
    known = (argparse, collections, dataclasses, functools, itertools, os, random, time, types)
    vars(module).update({each.__name__: each for each in known}, np=np, pd=pd, keras=keras)
    vars(module).update(gingham=gingham, other=types.ModuleType("users_settings"), traces=[])
    exec(text.replace("; ", "\n"), vars(module))
    return vars(module)


CLASS = "class C:;  by = 1;  def get(self): return self.by * k; k = 1; c = C(); "
TABLE = "k = pd.DataFrame({'a': [1.0], 'b': [3.0], 'c': ['text']}); "
SCALER = "from sklearn.preprocessing import StandardScaler; k = StandardScaler().fit([[1.0]]); "

# Each `f` multiplies by 1, and after the change by 3.
CHANGES = [
    ("k = 1; f = lambda x: x * k", "k = 3"),
    ("k = 1; g = lambda: k; f = lambda x: x * g()", "k = 3"),
    ("g = lambda: 1; f = lambda x: x * g()", "g = lambda: 3"),
    ("k = 1; f = lambda x: keras.ops.cond(x > 0, lambda: x * k, lambda: x)", "k = 3"),
    ("k = 1; f = gingham.grad(lambda x: x * k)", "k = 3"),
    ("k = 1; g = gingham.jit(lambda x: x * k); f = lambda x: g(x)", "k = 3"),
    ("k = 1; f = functools.partial(lambda a, x: x * a * k, 1)", "k = 3"),
    ("k = [1]; f = lambda x, by=k: x * by[0]", "k[0] = 3"),
    ("f = lambda x: x * len(k); k = [0]", "k += [0, 0]"),
    ("k = {'a': [{'b': 1}]}; f = lambda x: x * k['a'][0]['b']", "k['a'][0]['b'] = 3"),
    ("k = {}; f = lambda x: x * k.get('a', 1)", "k['a'] = 3"),
    ("k = set(); f = lambda x: x * (3 if 'a' in k else 1)", "k.add('a')"),
    ("k = collections.deque([1]); f = lambda x: x * sum(k)", "k.append(2)"),
    ("k = collections.UserDict(a=1); f = lambda x: x * k['a']", "k['a'] = 3"),
    ("k = np.ones(2**19); f = lambda x: x * float(k[::2].max())", "k[-2] = 3"),
    ("k = (np.ones(1),); f = lambda x: x * k[0][0]", "k[0][0] = 3"),
    ("k = np.ones(1); f = lambda x: x * k.shape[0]", "k = np.ones(3)"),
    ("k = pd.Series([1.0]); f = lambda x: x * float(k.sum())", "k.iloc[0] = 3"),
    ("k = keras.ops.ones(()); f = lambda x: x * k", "k = k * 3"),
    ("k = argparse.Namespace(a=1); f = lambda x: x * k.a", "k.a = 3"),
    ("k = argparse.Namespace(a=1); f = lambda x: x * vars(k)['a']", "k.a = 3"),
    ("k = types.SimpleNamespace(a=1); f = lambda x: x * k.a", "k.a = 3"),
    ("k = dataclasses.make_dataclass('K', ['a'], slots=True)(1); f = lambda x: x * k.a", "k.a = 3"),
    ("@dataclasses.dataclass; class K: a: int = 1; k = K(); f = lambda x: x * k.a", "k.a = 3"),
    ("k = keras.utils.Config(a=1); f = lambda x: x * k.a", "k.a = 3"),
    ("k = keras.callbacks.Callback(); k.a = 1; f = lambda x: x * k.a", "k.a = 3"),
    ("import threading; k = threading.local(); k.a = 1; f = lambda x: x * k.a", "k.a = 3"),
    ("other.k = 1; f = lambda x: x * other.k", "other.k = 3"),
    ("other.k = 1; f = lambda x: x * getattr(other, 'k')", "other.k = 3"),
    ("k = {'add': 1}; f = lambda x: x * k['add']", "k['add'] = 3"),
    ("k = pd.Series([1.0]); f = lambda x: x * k.add(0).sum()", "k.iloc[0] = 3"),
    (TABLE + "f = lambda x: x * k['a'].sum()", "k.loc[0, 'a'] = 3"),
    (TABLE + "f = lambda x: x * k.loc[0, 'a']", "k.columns = ['b', 'a', 'c']"),
    (SCALER + "f = lambda x: x * k.mean_[0]", "k.fit([[3.0]])"),
    (SCALER + "f = lambda x: x * k.inverse_transform([[0.0]])[0, 0]", "k.fit([[3.0]])"),
    ("import scipy.sparse as s; k = s.csr_array([[1]]); f = lambda x: x * k.sum()", "k.data *= 3"),
    ("def f(x): return x * f.k; f.k = 1", "f.k = 3"),
    ("def f(x): return x", "f.__code__ = (lambda x: x * 3).__code__"),
    ("k = np.ones(()); f = functools.partial(lambda x, by: x * by, by=k)", "k[...] = 3"),
    ("k = {'a': 1}; f = functools.partial(lambda by, x: x * by['a'], k)", "k['a'] = 3"),
    ("k = {'a': 1}; get = k.get; f = lambda x: x * get('a')", "k['a'] = 3"),
    ("k = {'a': 1}; v = types.MappingProxyType(k); f = lambda x: x * v['a']", "k['a'] = 3"),
    ("g = functools.cache(lambda: {'a': 1}); g(); f = lambda x: x * g()['a']", "g()['a'] = 3"),
    ("import threading; k = threading.Event(); f = lambda x: x + 2 * k.is_set()", "k.set()"),
    ("import contextvars as c; k = c.ContextVar('k'); f = lambda x: x * k.get(1)", "k.set(3)"),
    ("import multiprocessing as m; k = m.Value('d', 1); f = lambda x: x * k.value", "k.value = 3"),
    ("k = np.ma.array([1, 2], mask=[0, 1]); f = lambda x: x * k.sum()", "k.mask[1] = False"),
    ("k = 1; g = np.vectorize(lambda a: a * k); f = lambda x: x * g(1)", "k = 3"),
    ("k = 1; f = lambda x: x * (3 if k is True else 1)", "k = True"),
    ("k = 1; f = lambda x: x * (1 if isinstance(k, int) else 3)", "k = 1.0"),
    ("k, other.len = [1], 1; f = lambda x: x * np.dot(other.len, k)[0]", "k[0] = 3"),
    ("k = keras.initializers.Constant(1); f = lambda x: x * k(())", "k.value = 3"),
    ("k = keras.Layer(); k.a = 1; f = lambda x: x * k.a", "vars(k).update(a=3)"),
    (CLASS + "import weakref; r = weakref.ref(c); f = lambda x: x * r().by", "c.by = 3"),
    (CLASS + "a = np.array([c]); f = lambda x: x * sum(y.by for y in a)", "c.by = 3"),
    (CLASS + "class D(C): pass; f = lambda x: x * D.by", "D.by = 3"),
    (CLASS + "class D(C): pass; d = D(); f = lambda x: x * d.by", "D.by = 3"),
    ("class D(dict): pass; k = D(); k.a = 1; f = lambda x: x * k.a", "k.a = 3"),
    (
        "class T(tuple):;  def get(self): return k; k, t = 1, T(); f = lambda x: x * t.get()",
        "k = 3",
    ),
    ("k = {}; k['k'] = [k] * 99; f = lambda x: x * k.get('a', 1)", "k['a'] = 3"),
    (CLASS + "import copy; f = lambda x: x * copy.copy(c).a; c.a = 1", "c.a = 3"),
    (CLASS + "C.g = classmethod(lambda cls: cls.by); f = lambda x: x * C.g()", "C.by = 3"),
    (CLASS + "C.g = lambda self: type(self).by; f = lambda x: x * c.g()", "C.by = 3"),
    (CLASS + "f = lambda x: x * C.by", "C.by = 3"),
    (CLASS + "f = lambda x: x * c.get()", "C.by = 3"),
    (CLASS + "f = lambda x: x * c.get()", "c.by = 3"),
    (CLASS + "f = lambda x: x * c.get()", "k = 3"),
    (CLASS + "f = lambda x: x * C().get()", "k = 3"),
    (CLASS + "f = lambda x: x * c.get()", "C.get = lambda self: 3"),
    (CLASS + "C.p = property(C.get); f = lambda x: x * c.p", "k = 3"),
    (CLASS + "C.__call__ = lambda self, x: x * k; f = c", "k = 3"),
    (
        CLASS + "class D(C):;  def get(self): return super().get(); f = lambda x: x * D().get()",
        "k = 3",
    ),
    (
        CLASS + "class D(C):;  def __call__(self, x): return x * super().get(); f = D()",
        "k = 3",
    ),
    (
        "def make():;  k = 1;  def put():;   nonlocal k;   k = 3;  return put, lambda x: x * k; "
        "put, f = make()",
        "put()",
    ),
]


@pytest.mark.parametrize(("text", "change"), CHANGES)
def test_a_change_is_seen(text, change):
    names = program(text)
    compiled = gingham.jit(names["f"])
    assert [compiled(ONE), compiled(ONE)] == [1, 1] and not compiled.versions.changes
    exec(change, names)
    assert [compiled(ONE), compiled(ONE)] == [3, 3] and compiled.versions.changes == 1


def test_the_environment_an_import_and_keras_settings(monkeypatch):
    def f(x):
        import users_settings

        return x * int(os.getenv("BY", "1")) * users_settings.by + keras.config.epsilon()

    monkeypatch.setitem(
        sys.modules, "users_settings", settings := types.ModuleType("users_settings")
    )
    settings.by, compiled = 1, gingham.jit(f)
    assert compiled(ONE) == pytest.approx(1)
    monkeypatch.setenv("BY", "2")
    assert compiled(ONE) == pytest.approx(2)
    settings.by = 3
    assert compiled(ONE) == pytest.approx(6)
    monkeypatch.setattr("keras.src.backend.config._EPSILON", 1.0)
    assert compiled(ONE) == 7


@pytest.mark.parametrize("static", [(), 1])
def test_an_object_that_is_an_argument(static):
    config = program(CLASS)["c"]
    compiled = gingham.jit(lambda x, config: x * config.by, static_argnums=static)
    assert compiled(ONE, config) == 1
    config.by = 3
    assert compiled(ONE, config) == 3


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("k = {'a': 1, 'loss': 0}; g = lambda: k['a']", "k['loss'] = 5"),
        ("k = types.SimpleNamespace(a=1, epoch=0); g = lambda: k.a", "k.epoch = 5"),
        ("k = np.ones((1, 2)); g = lambda: len(k) * k.shape[1] / k.size", "k[:] = 5"),
        ("k = np.ones((2, 1)); g = lambda: k[0].size", "k[:] = 5"),
        (TABLE + "g = lambda: len(k.columns) - 2", "k.loc[0, 'a'] = 5"),
        ("import sys; g = lambda: int(sys.modules.get('other') is None)", "import colorsys"),
        ("k = [1.0]; g = lambda: sum(k)", "k = [1.0]"),
        ("k = float('nan'); g = lambda: int(k != k)", "pass"),
        ("n = 0; def g():;  global n;  n += 1;  return 1", "n = 7"),
        ("n = [0]; def g():;  n[0] += 1;  return 1", "n[0] = 7"),
        (CLASS + "def g():;  c.by += 1;  return 1", "c.by = 7"),
        (CLASS + "def g():;  own = C();  own.by = own.by * 1.0 + 1;  return own.by - 1", "pass"),
    ],
)
def test_what_decides_nothing_compiles_nothing(text, change):
    names = program(f"{text}; def f(x):;  traces.append(1);  return x * g()")
    compiled = gingham.jit(names["f"])
    assert compiled(ONE) == 1
    exec(change, names)
    assert compiled(ONE) == 1 and names["traces"] == [1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g = np.random.rand", "random numbers"),
        ("g = lambda: random.random()", "random numbers"),
        ("rng = np.random.default_rng(0); g = lambda: rng.normal()", "random numbers"),
        ("def g():;  from random import uniform;  return uniform(0, 1)", "random numbers"),
        ("g = lambda: np.random.default_rng().normal()", "a new random generator"),
        ("g = lambda: random.Random().random()", "other numbers each time"),
        ("g = lambda: keras.random.normal((), seed=keras.random.SeedGenerator())", "a new layer"),
        ("start = time.perf_counter(); g = lambda: time.perf_counter() - start", "a clock"),
        ("k = pd.Series(np.random.rand(10**5)); g = lambda: k.sample(9).sum()", "random numbers"),
        ("from datetime import datetime as d; g = lambda: d.now().microsecond", "a clock"),
        ("k = []; def g():;  k.append(1);  return len(k)", "reads and changes k"),
        ("steps = itertools.count(); g = lambda: next(steps)", "an iterator"),
        ("n = 0; def g():;  global n;  n += 1;  return n", "reads and changes n"),
    ],
)
def test_what_cannot_be_followed_runs_eagerly(text, cause):
    names = program(f"{text}; f = lambda x: x * g()")
    compiled = gingham.jit(names["f"])
    with pytest.warns(UserWarning, match=f"not compiled.*{cause}"):
        found = [compiled(ONE).item() for _ in range(4)]
    assert len(set(found)) == 4
    assert "n" not in names or found == [1, 2, 3, 4]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "g = lambda: np.random.default_rng(0).normal()",
        "def g():;  np.random.seed(0);  return np.random.rand()",
        "k = None; def g():;  global k;  k = k or np.random.rand();  return k",
        "g = lambda: np.random.RandomState(0).normal()",
        "timed = False; g = lambda: time.time() if timed else 2",
        "import logging; g = lambda: logging.makeLogRecord({}).lineno + 2",
        "import queue; q = queue.Queue(); g = lambda: q.put(1) or 2",
        "g = functools.cache(lambda: open(os.devnull).close() or 2)",
        "noisy = False; g = lambda: np.random.rand() if noisy else 2",
    ],
)
def test_what_only_looks_random_is_compiled(text):
    names = program(f"{text}; def f(x):;  traces.append(1);  return x * g()")
    compiled = gingham.jit(names["f"])
    first, traces = compiled(ONE), len(names["traces"])
    np.random.rand()
    assert compiled(ONE) == first and len(names["traces"]) == traces


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g = lambda: time.time() // 1e9", "reads a clock in"),
        ("from datetime import date; g = lambda: date.today().year", "reads a clock in"),
        ("g = lambda: np.random.default_rng().integers(1)", "a new random generator"),
        ("k = 1; g = lambda: globals()['k']", "globals"),
    ],
)
def test_two_traces_that_happen_to_agree_prove_nothing(text, cause):
    with pytest.warns(UserWarning, match=f"not compiled.*{cause}"):
        gingham.jit(program(f"{text}; f = lambda x: x * g()")["f"])(ONE)


def test_a_file_is_read_on_each_call(tmp_path):
    compiled = gingham.jit(lambda x: x * np.load(tmp_path / "by.npy"))
    for by in (1, 3):
        np.save(tmp_path / "by.npy", by)
        with pytest.warns(UserWarning, match="opens a file"):
            assert compiled(ONE) == by


@pytest.mark.parametrize(
    "text",
    [
        "np.random.seed(0); f = lambda x: x * np.random.rand()",
        "random.seed(0); f = lambda x: x * random.random()",
        "k = np.random.default_rng(0); f = lambda x: x * k.random()",
        "k = (n // 3 for n in range(9)); f = lambda x: x * next(k)",
        "k, n = itertools.count(), [0]; o = argparse.Namespace(k=k); def f(x):;  n[0] += 1;  "
        "return x * n[0] * next(o.k)",
        "import queue; k = queue.Queue(); [*map(k.put, range(9))]; f = lambda x: x * k.get(False)",
        "k = [*range(9)]; f = lambda x: x * k.pop()",
        "k = []; f = lambda x: k.append(1) or x * len(k)",
        "k = np.zeros(1); f = lambda x: x * np.add(k, 1, out=k)[0]",
        "k = pd.Series([0.0]); def f(x):;  k.iloc[0] += 1;  return x * k.sum()",
        "k = []; f = lambda x: k.append(x) or sum(k)",
        "k = collections.deque(maxlen=2); f = lambda x: k.append(x) or sum(k)",
        "k = {}; f = lambda x: x - k.setdefault('first', x)",
    ],
)
def test_a_dropped_trace_leaves_no_mark(text):
    def results(wrap):
        function = wrap(program(text)["f"])
        return [float(function(keras.ops.array(ONE * n))) for n in range(1, 6)]

    with pytest.warns(UserWarning, match="not compiled"):
        assert results(gingham.jit) == results(lambda f: f)


def test_a_loop_takes_an_item_on_each_turn():
    function = program("k = iter([1, 1, 2]); f = lambda x: keras.ops.map(lambda y: y + next(k), x)")
    with pytest.warns(UserWarning, match="turn by turn"):
        assert function["f"](np.zeros(3, "float32")).tolist() == [1, 1, 2]


def test_a_tensor_that_is_kept_for_the_next_call():
    text = "total = 0; def f(x):;  global total;  total = total + x;  return total"
    compiled = gingham.jit(program(text)["f"])
    with pytest.warns(UserWarning, match="reads and changes total"):
        assert [compiled(ONE) for _ in range(3)] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*not compiled")
@pytest.mark.parametrize("wrap", [lambda f: f, gingham.jit])
@pytest.mark.parametrize(
    "loop",
    [
        "keras.ops.map(lambda row: row + g(), x)",
        "keras.ops.vectorized_map(lambda row: row + g(), x)",
        "keras.ops.scan(lambda c, row: (c, row + g()), 0, x, reverse=True)[1][::-1]",
        "keras.ops.fori_loop(0, 3, lambda i, a: a + g() * keras.ops.one_hot(i, 3), x)",
    ],
)
def test_a_loops_python_gives_each_turn_its_own_number(loop, wrap):
    counting = "n = 0; def g():;  global n;  n += 1;  return n"
    counted, drawn = [
        wrap(program(f"{text}; f = lambda x: {loop}")["f"])
        for text in (counting, "g = random.random")
    ]
    with pytest.warns(UserWarning, match="turn by turn"):
        assert counted(np.zeros(3, "float32")).tolist() == [1, 2, 3]
        assert len(set(drawn(np.zeros(3, "float32")).tolist())) == 3


@pytest.mark.filterwarnings("error")
def test_a_column_of_a_table_and_a_librarys_flags():
    config = "from absl import flags; c = flags.FlagValues(); "
    config += "flags.DEFINE_integer('by', 1, '', flag_values=c); c(['']); "
    names = program(TABLE + config + "f = lambda x: x * k.a.sum() * c.by")
    compiled = gingham.jit(names["f"])
    assert compiled(ONE) == 1
    names["k"].loc[0, "b"] = 5
    assert compiled(ONE) == 1 and not compiled.versions.changes
    names["c"].by = 3
    assert compiled(ONE) == 3


def test_a_draw_in_a_later_signature_only():
    compiled = gingham.jit(lambda x, noisy: x * (random.choice([1, 1]) if noisy else 1))
    assert compiled(ONE, False) == 1
    with pytest.warns(UserWarning, match="random numbers"):
        assert compiled(ONE, True) == 1


def test_a_large_array_that_is_compared_is_named():
    table = np.ones(2**22)
    with pytest.warns(UserWarning, match="reads table, so each call compares 32 MB"):
        gingham.jit(lambda x: x * table.max())(ONE)
