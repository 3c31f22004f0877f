"""PlaidML-era errors name the Keras 3 spelling, and installation hints can be followed."""

import json
import shutil
import types
from pathlib import Path

import keras
import pytest

import gingham
from gingham.cli.environment import hints, porting

ROOT = Path(__file__).parents[2]
MISTAKES = {
    "import plaidml.keras": "gingham.install_backend()",
    "K.mean": "`keras.ops.mean`",
    "from keras.backend import permute_dimensions": "`keras.ops.transpose`",
    "K.gradients": "keras.ops.grad",
    "K.variable": "keras.Variable",
    "K.learning_phase": "`training`",
    "K.random_normal": "keras.random.normal",
    "K.image_dim_ordering": "image_data_format",
    "keras.optimizers.Adam(lr=0.1)": "learning_rate=",
    "model.optimizer.lr": "optimizer.learning_rate",
    "keras.optimizers.rmsprop": "RMSprop",
    "model.fit_generator": "`model.fit(...)`",
    "model.predict_generator": "`model.predict(...)`",
    "model.fit(0, nb_epoch=1)": "epochs=",
    "model.predict_classes": "argmax",
    "model.predict_proba": "`model.predict(x)`",
    "from keras.utils import np_utils": "`keras.utils.to_categorical`",
    "from keras.utils.np_utils import to_categorical": "`keras.utils.to_categorical`",
    "from keras.preprocessing.image import ImageDataGenerator": "image_dataset_from_directory",
    "from keras.preprocessing.text import Tokenizer": "TextVectorization",
    "keras.preprocessing.text": "TextVectorization",
    "from keras.layers.convolutional import Conv2D": "`from keras.layers import",
    "from keras.layers import core": "`from keras.layers import",
    "from keras.engine.topology import Layer": "`keras.Layer`",
    "model.save_weights('w.h5')": "m.weights.h5",
    "keras.callbacks.ModelCheckpoint('w.h5', save_weights_only=True)": "m.weights.h5",
    "keras.callbacks.ModelCheckpoint('w.hdf5')": "m.keras",
}


def advice_for(code):
    model = keras.Sequential()
    model.compile("sgd", "mse")
    with pytest.raises((ImportError, AttributeError, TypeError, ValueError)) as caught:
        exec(code, {"keras": keras, "K": keras.backend, "model": model})
    return porting.advice_for(caught.value)


@pytest.mark.parametrize("code", MISTAKES)
def test_each_old_spelling_gets_one_line(code):
    assert MISTAKES[code] in (advice := advice_for(code)) and "\n" not in advice


@pytest.mark.parametrize("code", ["K.mena", "import plaid", "int('lr')", "keras.layers.Dnese"])
def test_other_errors_get_none(code):
    assert advice_for(code) is None


def test_the_page_has_the_same_list_and_its_ops_exist():
    assert porting.table() in (ROOT / "docs" / "plaidml.md").read_text("utf-8")
    (renamed,) = [change["renamed"] for change in porting._changes() if "renamed" in change]
    assert all(callable(eval(f"keras.ops.{name}")) for name in renamed.values())


def test_only_gingham_run_adds_the_line(sandbox):
    for name in ("_gingham_startup.py", "_gingham_startup.pth"):
        shutil.copy(ROOT / "core" / "startup" / name, sandbox.site)
    (sandbox.root / "old.py").write_text("import plaidml.keras\n")
    plain = sandbox.run("old.py", status=1).stderr.splitlines()
    *usual, added = sandbox.gingham("run", "old.py", status=1).stderr.splitlines()
    assert usual == plain and "gingham.install_backend()" in added


def test_a_plugin_comes_from_where_gingham_did(monkeypatch, tmp_path):
    def command(origin):
        installed = types.SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
        monkeypatch.setattr(hints.metadata, "distributions", lambda name: [installed])
        return hints._command("opencl", "plugins/opencl")

    folder, tail = tmp_path.as_uri(), f"{gingham.__version__}-py3-none-any.whl"
    wheel = {"url": f"{folder}/gingham-{tail}", "archive_info": {}}
    for origin in (None, wheel, {"url": folder, "dir_info": {}}):  # Nothing is there any more.
        assert command(origin).startswith(f"Get gingham_opencl-{tail} from where gingham came")
    (tmp_path / f"gingham_opencl-{tail}").touch()
    assert command(wheel) == f'pip install "{folder}/gingham_opencl-{tail}"'
    (tmp_path / "plugins" / "opencl").mkdir(parents=True)
    assert command({"url": folder, "dir_info": {}}) == f'pip install "{folder}/plugins/opencl"'
    cloned = {"url": "https://host/g", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert command(cloned) == 'pip install "git+https://host/g@abc#subdirectory=plugins/opencl"'
