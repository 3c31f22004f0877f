"""Models come back as they were saved, and go out to transformers."""

import gc
import json
import warnings
import weakref

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file

from gingham.errors import PresetError
from keras_gingham import stream
from language_models import tiny
from language_models.tiny import FAMILIES, hub, made

pytestmark = pytest.mark.filterwarnings("ignore:`model.quantize")
full = pytest.mark.full
MESSAGES = [{"role": "user", "content": "12 (a\n\nb"}]


def tuned(preset, mode, lora=True, **options):
    model = tiny.load(preset, **options)
    if mode:
        model.quantize(mode, verbose=False)  # Whole, with a preprocessor that has not run.
    if lora:
        model.backbone.enable_lora(2)
        for weight in model.backbone.trainable_weights:  # Small beside a step of int4.
            weight.assign(np.random.default_rng(0).standard_normal(weight.shape) * 0.05)
    return model


def reloaded(model, folder, form):
    if form == "preset":
        model.save_to_preset(str(folder))
        return type(model).from_preset(str(folder))
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize("form", ["preset", "keras"])
@pytest.mark.parametrize(
    ("mode", "lora"),
    [("int4", True), (None, True), ("int8", False), pytest.param("int8", True, marks=full)],
)
def test_a_task_comes_back_whole(preset, tmp_path, form, mode, lora):
    model = tuned(preset, mode, lora)
    again = reloaded(model, tmp_path, form)
    np.testing.assert_allclose(tiny.outputs(again), tiny.outputs(model), atol=1e-5)
    assert again.backbone.tie_word_embeddings
    assert stream(again, MESSAGES).prompt_ids == stream(model, MESSAGES).prompt_ids
    assert again.preprocessor.tokenizer.end_token == "<|im_end|>"


def test_a_quantized_model_keeps_its_dtype_unless_asked(preset, tmp_path):
    again = reloaded(tuned(preset, "int8", False, dtype="bfloat16"), tmp_path, "preset")
    assert again.backbone.token_embedding.compute_dtype == "bfloat16"
    backbone = hub.models.Backbone.from_preset(str(tmp_path), dtype="float32")
    embedding = backbone.token_embedding
    assert (embedding.compute_dtype, embedding.quantization_mode) == ("float32", "int8")


def test_lora_goes_on_from_a_sharded_preset(preset, tmp_path):
    (model := tuned(preset, "int4")).save_to_preset(str(tmp_path), max_shard_size=6e-6)
    assert (tmp_path / "model_00001.weights.h5").exists()
    (again := tiny.load(tmp_path)).backbone.enable_lora(2)
    for ours, theirs in zip(again.trainable_weights, model.trainable_weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("mode", ["int4", "int8"])
def test_a_quantized_head_comes_back(tmp_path, mode):
    backbone = hub.models.BertBackbone(64, 1, 2, 16, 16, max_sequence_length=8)
    (model := hub.models.BertTextClassifier(backbone, 3)).quantize(mode, verbose=False)
    inputs = tiny.prompts([8], 8) | {"segment_ids": np.zeros((1, 8), "int32")}
    np.testing.assert_array_equal(reloaded(model, tmp_path, "preset")(inputs), model(inputs))


@full
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_comes_back_in_int4_with_lora(tmp_path, family):
    (model := made(family)).quantize("int4", verbose=False)
    model.backbone.enable_lora(2)
    tiny.scramble(model.trainable_weights)
    again = reloaded(model, tmp_path, "preset")
    for ours, theirs in zip(again.weights, model.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def as_kerashub_saves(value):
    if not isinstance(value, dict):
        return value
    dropped = ("tie_word_embeddings", "bos_token", "eos_token")
    kept = {name: as_kerashub_saves(each) for name, each in value.items() if name not in dropped}
    return kept | {name: None for name in ("default_policy", "source_name") if name in kept}


@pytest.mark.parametrize("mode", [None, "int4"])
def test_a_preset_that_kerashub_saved_by_itself_opens(preset, tmp_path, mode):
    (model := tuned(preset, mode, False)).save_to_preset(str(tmp_path))
    (tmp_path / "assets/tokenizer/published.json").unlink()
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(as_kerashub_saves(json.loads(path.read_text()))))
    with pytest.warns(UserWarning, match=r"they are <\|im_start\|> and <\|im_end\|>"):
        again = tiny.load(tmp_path)
    np.testing.assert_array_equal(tiny.outputs(again), tiny.outputs(model))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert reloaded(again, tmp_path, "preset").backbone.get_config()["tie_word_embeddings"]


def test_untied_embeddings_stay_so(tmp_path):
    backbone = hub.models.LlamaBackbone(64, 1, 2, 16, 16, 1)
    backbone.save_weights(path := tmp_path / "m.weights.h5")
    backbone.load_weights(path)
    assert not backbone.token_embedding.tie_weights


@pytest.mark.parametrize("method", ["save_to_preset", "export_to_transformers"])
def test_a_save_that_fails_changes_nothing(model, preset, tmp_path, monkeypatch, method):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "notes.txt").write_text("mine")
    getattr(model, method)(str(tmp_path))
    before, other = contents(), tuned(preset, "int8")
    monkeypatch.setattr(type(other.preprocessor.tokenizer), "save_assets", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        getattr(other, method)(tmp_path)
    assert contents() == before and before[tmp_path / "notes.txt"] == b"mine"


def test_a_save_of_lora_weights_that_fails_keeps_the_earlier_ones(preset, tmp_path, monkeypatch):
    backbone, path = tuned(preset, None).backbone, tmp_path / "tuned.lora.h5"
    backbone.save_lora_weights(path)
    before = path.read_bytes()
    monkeypatch.setattr("h5py.Group.create_dataset", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backbone.save_lora_weights(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_an_export_holds_the_published_weights_and_tokenizer(model, preset, tmp_path):
    model.export_to_transformers(tmp_path)
    exported = load_file(tmp_path / "model.safetensors")
    for name, weight in load_file(f"{preset}/model.safetensors").items():
        np.testing.assert_array_equal(exported[name], weight)
    assert json.loads((tmp_path / "config.json").read_text())["rms_norm_eps"] == 1e-2
    assert stream(tiny.load(tmp_path), MESSAGES).prompt_ids == stream(model, MESSAGES).prompt_ids


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_export_expands_quantized_weights_and_adds_lora(tmp_path, is_tied):
    backbone = hub.models.Llama3Backbone(64, 1, 2, 16, 16, 1, tie_word_embeddings=is_tied)
    tiny.scramble(backbone.weights)
    backbone.quantize("int4", verbose=False)
    backbone.enable_lora(2)
    tiny.scramble(backbone.trainable_weights)
    (model := hub.models.Llama3CausalLM(backbone)).export_to_transformers(tmp_path)
    again = tiny.load(tmp_path, preprocessor=None)
    np.testing.assert_allclose(tiny.outputs(again), tiny.outputs(model), atol=1e-4)


@pytest.mark.parametrize("setting", [{"attention_bias": True}, {"hidden_act": "gelu"}])
def test_a_llama_that_would_load_wrongly_is_refused(tmp_path, setting):
    with pytest.raises(PresetError, match=next(iter(setting))):
        tiny.load(tiny.publish(tmp_path, **setting))


def test_quantizing_lets_go_of_the_floats(preset):
    list(stream(model := tiny.load(preset), "a", 2))
    floats = weakref.ref(model.backbone.token_embedding.embeddings.value.computed())
    model.backbone.quantize("int8", verbose=False)
    gc.collect()
    assert floats() is None


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_depth_anything_resizes_with_corners_in_place(data_format):
    from keras_hub.src.models.depth_anything.depth_anything_layers import interpolate
    from scipy import ndimage

    x = np.random.default_rng(0).standard_normal((2, 4, 4, 4), "float32")
    factors = (1, 9 / 4, 3 / 4, 1) if data_format == "channels_last" else (1, 1, 9 / 4, 3 / 4)
    expected = ndimage.zoom(x, factors, order=1)
    np.testing.assert_allclose(interpolate(x, (9, 3), data_format), expected, atol=1e-6)
