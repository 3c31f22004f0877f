"""A publisher's settings are used or refused, and never ignored."""

import json

import pytest

from gingham.errors import PresetError
from language_models.tiny import hub

GPT2 = {"model_type": "gpt2", "vocab_size": 8, "n_layer": 1, "n_head": 2, "n_embd": 4}
GPT2 |= {"resid_pdrop": 0.0, "n_positions": 4, "activation_function": "gelu_new"}
QWEN = {"model_type": "qwen2", "vocab_size": 8, "hidden_size": 4, "intermediate_size": 4}
QWEN |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN |= {"rms_norm_eps": 1e-6, "rope_theta": 100, "rope_scaling": None, "hidden_act": "silu"}
QWEN |= {"use_sliding_window": False, "sliding_window": 4, "tie_word_embeddings": True}


def backbone(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return hub.models.Backbone.from_preset(str(folder), load_weights=False)


def test_the_usual_settings_load(tmp_path):
    assert backbone(tmp_path, GPT2 | {"n_inner": None}).intermediate_dim == 16
    assert backbone(tmp_path, GPT2 | {"n_inner": 6}).intermediate_dim == 6
    assert backbone(tmp_path, QWEN | {"rope_parameters": {"rope_type": "default"}}).num_layers == 1


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPT2 | {"activation_function": "relu"}, "relu"),
        (GPT2 | {"layer_norm_epsilon": 1e-3}, "layer_norm_epsilon"),
        (QWEN | {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        (QWEN | {"model_type": "qwen3", "rope_parameters": {"rope_type": "yarn"}}, "yarn"),
    ],
)
def test_a_model_that_would_load_wrongly_is_refused(tmp_path, config, named):
    with pytest.raises(PresetError, match=named):
        backbone(tmp_path, config)
