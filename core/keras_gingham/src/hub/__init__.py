"""KerasHub on gingham: generating, streaming, and models that come back as they were saved.

These modules load while Keras does, so they use Keras and import KerasHub only inside functions.
"""

import functools
from typing import Any

from keras_gingham.src import patches
from keras_gingham.src.hub import (
    configs,
    exporting,
    generating,
    loading,
    published,
    quantizing,
    resizing,
    weights,
)
from keras_gingham.src.hub.imports import after_import, wrap_on_import


def patch_on_import() -> None:
    wrappers: dict[patches.Patch, Any] = {
        patches.QUANTIZE: quantizing.quantize,
        patches.HUB_LOAD_TASK: loading.without_collections,
        patches.HUB_GENERATE: generating.generate,
        patches.HUB_CONVERT_SETTINGS: configs.convert_settings,
        patches.HUB_MAKE_LLAMA: configs.make_llama,
        patches.HUB_LLAMA_CONFIG: configs.llama_config,
        patches.HUB_BACKBONE_CONFIG: configs.backbone_config,
        patches.HUB_BACKBONE_ARGUMENTS: configs.backbone_arguments,
        patches.HUB_ENABLE_LORA: weights.enable_lora,
        patches.HUB_CONVERT_TOKENIZER: published.convert_tokenizer,
        patches.HUB_SAVE_ASSETS: published.save_assets,
        patches.HUB_LOAD_ASSETS: published.load_assets,
        patches.HUB_FETCH_ASSETS: published.fetch_assets,
        patches.HUB_TOKENIZER_CONFIG: published.tokenizer_config,
        patches.HUB_MAKE_TOKENIZER: published.make_llama_tokenizer,
        patches.HUB_SAVE_FOLDER: exporting.into_draft,
        patches.HUB_EXPORT_BACKBONE: exporting.export_backbone,
        patches.HUB_EXPORT_TOKENIZER: exporting.export_tokenizer,
        patches.HUB_INTERPOLATE: resizing.interpolate,
    }
    for patch, wrapper in wrappers.items():
        wrap_on_import(patch, wrapper)
    after_import(
        "keras_hub.src.utils.transformers.export.hf_exporter",
        functools.partial(patches.HUB_EXPORT_BACKEND.replace, exporting.naming_numpy_backend),
    )
    after_import("keras_hub.src.models.backbone", _patch_layers)


def _patch_layers() -> None:
    patches.SAVE_LAYER.wrap(weights.save)
    patches.LOAD_LAYER.wrap(weights.load)
    patches.FIND_POLICY.wrap(loading.find_policy)
    patches.SKIPPED_ATTRIBUTES.replace(functools.cache)
