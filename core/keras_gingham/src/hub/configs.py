"""What KerasHub leaves out of a model's description, when it converts, saves or loads one."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import keras

from gingham.errors import PresetError
from keras_gingham.src.hub.standin import StandIn
from keras_gingham.src.internals import inside

_Settings = dict[str, tuple[Any, ...]]
"""Those that KerasHub does not read, and the values that its layers are right for."""

_OF_GPT2: _Settings = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}
_OF_LLAMA: _Settings = {"attention_bias": (False,), "mlp_bias": (False,), "hidden_act": ("silu",)}
_OF_RELATIVES: _Settings = {"rope_scaling": ("default",), "hidden_act": ("silu",)}

untold_backbones: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that were not told whether their embeddings are tied, so that their weights' file says."""


def convert_settings(original: Callable[..., Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Convert the settings of a Llama, of one of its relatives, or of a GPT-2."""
    if theirs["model_type"] == "gpt2":
        _require(theirs, _OF_GPT2)
        return original(theirs) | {
            "intermediate_dim": theirs.get("n_inner") or 4 * theirs["n_embd"]
        }
    # transformers 5 keeps the scaling under the first name.
    rope = theirs.get("rope_parameters") or theirs.get("rope_scaling") or {}
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if theirs["model_type"] != "llama":
        _require(theirs | {"rope_scaling": scaling}, _OF_RELATIVES)
        return original(theirs)
    head_dim = theirs["hidden_size"] // theirs["num_attention_heads"]
    _require(theirs, _OF_LLAMA | {"head_dim": (head_dim,)})
    if scaling != "default":
        theirs = theirs | {"rope_scaling": rope}
    return original(theirs) | {"layer_norm_epsilon": theirs.get("rms_norm_eps", 1e-6)}


def _require(theirs: dict[str, Any], usual: _Settings) -> None:
    for name, values in usual.items():
        if theirs.get(name) not in (*values, None):
            raise PresetError(
                f"This model has {name}={theirs[name]!r}, and KerasHub's {theirs['model_type']} "
                f"only {values[0]!r}."
            )


def make_llama(original: Callable[..., None], backbone: Any, *args: Any, **kwargs: Any) -> None:
    original(backbone, *args, **kwargs)
    if "tie_word_embeddings" not in kwargs:
        untold_backbones.add(backbone)


def llama_config(original: Callable[..., Any], backbone: Any) -> dict[str, Any]:
    return original(backbone) | {"tie_word_embeddings": backbone.tie_word_embeddings}


def backbone_config(original: Callable[..., Any], backbone: Any) -> dict[str, Any]:
    """Keep the float dtype that a quantized backbone computes in."""
    by_path: dict[str, Any] = {}  # Some models give several layers one path, which a map refuses.
    for layer in inside(backbone).flatten_layers():
        if layer.path not in by_path or not layer.quantization_mode:
            by_path[layer.path] = layer
    config = original(StandIn(backbone, _flatten_layers=by_path.values))
    if _is_policy_map(config["dtype"]):
        own = getattr(backbone.dtype_policy, "default_policy", backbone.dtype_policy)
        config["dtype"] = _computing_in(own.name, config["dtype"])
    return config


def backbone_arguments(original: Callable[..., Any], loader: Any, **kwargs: Any) -> Any:
    """`from_preset` puts its `dtype`, even None, in place of the list of the quantized layers."""
    arguments, others = original(loader, **kwargs)
    saved, wanted = loader.config.get("config", {}).get("dtype"), arguments["dtype"]
    if _is_policy_map(saved) and wanted is None:
        arguments["dtype"] = copy.deepcopy(saved)
    elif _is_policy_map(saved) and not _is_policy_map(wanted):
        arguments["dtype"] = _computing_in(keras.dtype_policies.get(wanted).name, saved)
    return arguments, others


def _is_policy_map(dtype: Any) -> bool:
    return isinstance(dtype, dict) and dtype.get("class_name") == "DTypePolicyMap"


def _computing_in(name: str, policies: dict[str, Any]) -> dict[str, Any]:
    policies = copy.deepcopy(policies)
    policies["config"]["default_policy"] = name
    for policy in policies["config"]["policy_map"].values():
        policy["config"]["source_name" if "source_name" in policy["config"] else "name"] = name
    return policies
