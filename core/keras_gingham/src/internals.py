"""The private attributes of Keras and KerasHub that gingham uses, and the one way to reach them.

`inside(layer).flatten_layers()` is `layer._flatten_layers()`. A test fails when the code that
defines one of these changes upstream, or when another module reaches into an object of Keras's.
"""

from typing import Any

PRIVATE = {
    "keras.src.backend.common.variables:Variable": (
        "deferred_initialize dtype initializer maybe_autocast shape"
    ),
    "keras.src.backend.config:": "config",
    "keras.src.callbacks.progbar_logger:ProgbarLogger": "called_in_fit",
    "keras.src.layers.layer:Layer": (
        "call_has_mask_arg call_has_training_arg clear_losses flatten_layers layers "
        "non_trainable_variables quantization_geometry quantized_weight seed_generators "
        "tracker trainable_variables"
    ),
    "keras.src.layers.preprocessing.feature_space:FeatureSpace": (
        "check_if_built cross_features is_adapted list_adaptable_preprocessors merge_features "
        "preprocess_features sublayers_built"
    ),
    "keras.src.layers.preprocessing.hashed_crossing:HashedCrossing": "check_at_least_two_inputs",
    "keras.src.layers.preprocessing.index_lookup:IndexLookup": (
        "default_value ensure_known_vocab_size frozen_vocab_size has_input_vocabulary "
        "lookup_table_from_tokens oov_start_index record_vocabulary_size token_start_index"
    ),
    "keras.src.layers.preprocessing.normalization:Normalization": (
        "build_input_shape keep_axis mean_and_var_shape"
    ),
    "keras.src.layers.preprocessing.text_vectorization:TextVectorization": (
        "encoding has_input_vocabulary lookup_layer ngrams output_mode output_sequence_length "
        "split standardize"
    ),
    "keras.src.losses.loss:Loss": "dtype initial_dtype",
    "keras.src.metrics.metric:Metric": "dtype",
    "keras.src.metrics.regression_metrics:R2Score": "build built",
    "keras.src.models.functional:Functional": "standardize_inputs",
    "keras.src.models.sequential:Sequential": "functional",
    "keras.src.ops.function:Function": "inputs_struct nodes_by_depth outputs_struct",
    "keras.src.ops.symbolic_arguments:SymbolicArguments": "flat_arguments",
    "keras.src.quantizers.modes.int8:Int8Strategy": "get_reverse_lookup_quantized_weight",
    "keras.src.saving.saving_lib:H5IOStore": "h5_entry_path",
    "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter": "get_iterator",
    "keras.src.trainers.epoch_iterator:EpochIterator": "interrupted_warning",
    "keras.src.trainers.trainer:BaseTrainer": (
        "assert_compile_called compile_loss compile_metrics compute_loss "
        "flatten_metrics_in_order get_metrics_result_or_logs initial_epoch loss_tracker "
        "should_eval"
    ),
    "keras.src.utils.dataset_utils:": "rescale_dataset_split_sizes",
    "keras.src.utils.traceback_utils:": "keras_call_info_injected",
    "keras_hub.src.models.backbone:Backbone": "lora_enabled_layers",
    "keras_hub.src.models.llama.llama_causal_lm:LlamaCausalLM": "build_cache",
    "keras_hub.src.tokenizers.byte_pair_tokenizer:BytePairTokenizer": (
        "maybe_initialized_tokenizers set_vocabulary_and_merges_tokenizers tokenizer"
    ),
}
"""For each class or module, the names less their underscore. Subclasses use theirs directly."""

_NAMES = {name: f"_{name}" for names in PRIVATE.values() for name in names.split()}


class _Inside:
    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "_owner", owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, _NAMES[name])

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._owner, _NAMES[name], value)


def inside(owner: Any) -> Any:
    """Return a view of an object, whose attributes are its private ones."""
    return _Inside(owner)
