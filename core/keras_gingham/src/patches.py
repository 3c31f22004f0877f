"""Every part of Keras or KerasHub that gingham replaces, and why. Nothing else assigns to them.

A test fails when the code of any of these changes upstream, or when another file comes to name it.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from keras.src.utils.module_utils import LazyModule

from gingham.tensor import Tensor


@dataclass(frozen=True)
class Patch:
    """`targets` are like "package.module:Class.method"."""

    reason: str
    targets: tuple[str, ...]

    def replace(self, make: Callable[[Any], Any]) -> None:
        """Put `make(original)` in the place of each target."""
        for target in self.targets:
            module, _, path = target.partition(":")
            inside, _, name = path.rpartition(".")
            owner = pkgutil.resolve_name(f"{module}:{inside}")
            setattr(owner, name, make(getattr(owner, name)))

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """Have each call go to `wrapper(original, ...)`."""

        def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
            call: Any = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
            call.__signature__ = inspect.signature(original)  # Keras reads a constructor's.
            return call

        self.replace(wrapped)

    def wrap_each(self, wrappers: ModuleType) -> None:
        """Wrap each target in its namesake: `IndexLookup._find` in `index_lookup_find`."""
        for target in self.targets:
            words = re.findall("[A-Z]?[a-z]+", target.partition(":")[2])
            Patch(self.reason, (target,)).wrap(getattr(wrappers, "_".join(words).lower()))


def _in_layers(module: str, owner: str, methods: str) -> tuple[str, ...]:
    prefix = f"keras.src.layers.preprocessing.{module}:{owner}"
    return tuple(f"{prefix}.{method}" for method in methods.split())


# In a job of several ranks. Their wrappers are in `trainer.parallel.adapters`. Without the first
# three, training would go on with wrong gradients, and no error.
OPTIMIZER_APPLY = Patch(
    "Gradients are averaged over the ranks, in a custom train_step too.",
    (
        "keras.src.optimizers.base_optimizer:BaseOptimizer.apply",
        "keras.src.optimizers.loss_scale_optimizer:LossScaleOptimizer.apply",
    ),
)
SCALE_LOSS = Patch(
    "A loss that is not reduced is summed over the rows of all ranks.",
    (
        "keras.src.optimizers.base_optimizer:BaseOptimizer.scale_loss",
        "keras.src.optimizers.loss_scale_optimizer:LossScaleOptimizer.scale_loss",
    ),
)
REDUCE_LOSS = Patch(
    "A loss is divided by the count, or the weights, of all ranks.",
    (
        "keras.src.losses.loss:reduce_weighted_values",
        "keras.src.losses.losses:reduce_weighted_values",  # Imported by name, for one loss.
    ),
)
UPDATE_MEAN = Patch(
    "One number for the whole batch counts once, not once for each rank.",
    ("keras.src.metrics.reduction_metrics:Mean.update_state",),
)
INTERACTIVE_LOGGING = Patch(
    "Only the first rank prints.", ("keras.src.utils.io_utils:is_interactive_logging_enabled",)
)

# In every process.
SAVE = Patch(
    "Keras writes into the file that it replaces, so a failure destroys that. See `saving`.",
    (
        "keras.src.saving.saving_lib:save_model",
        "keras.src.saving.saving_lib:save_weights_only",
        "keras.src.legacy.saving.legacy_h5_format:save_model_to_hdf5",
    ),
)
SAVE_EDITED = Patch(
    "The same, for edited weights.", ("keras.src.saving.file_editor:KerasFileEditor.save",)
)
SAVE_IMAGE = Patch("The same, for an image.", ("keras.src.utils.image_utils:save_img",))
BACK_UP = Patch(
    "The same, for a backup, whose weights and epoch must be replaced together.",
    ("keras.src.callbacks.backup_and_restore:BackupAndRestore._save_model",),
)
LOAD_WEIGHTS = Patch(
    "A file that is refused leaves the model partly loaded. See `undoing`.",
    ("keras.src.saving.saving_lib:load_weights_only",),
)
LOAD_LEGACY_WEIGHTS = Patch(
    "The same, for Keras 2's files.",
    (
        "keras.src.legacy.saving.legacy_h5_format:load_weights_from_hdf5_group",
        "keras.src.legacy.saving.legacy_h5_format:load_weights_from_hdf5_group_by_name",
    ),
)
SET_WEIGHTS = Patch("The same, for a list.", ("keras.src.layers.layer:Layer.set_weights",))
X64_MODE = Patch(
    'Keras holds outside backends to "off", which narrows what is declared as 64-bit.',
    ("keras.src.backend.config:x64_mode",),
)
X64_BACKENDS = Patch(
    "`set_x64_mode` knows its backends by name.", ("keras.src.backend.config:_X64_BACKENDS",)
)
SYMBOLIC_CALL = Patch(
    "Keras takes a NumPy operand's 64 bits as declared, and would widen a float32 model.",
    ("keras.src.ops.operation:Operation.symbolic_call",),
)
CONVERT_INPUT = Patch(
    "A float64 layer's NumPy argument goes through float32.",
    ("keras.src.dtype_policies.dtype_policy:DTypePolicy.convert_input",),
)
SEQUENTIAL_DTYPE = Patch(
    "A Sequential with no Input rounds its data to float32, even for float64 layers.",
    ("keras.src.models.sequential:Sequential.input_dtype",),
)
SEQUENTIAL_BUILD = Patch(
    "Its input takes the first layer's dtype, which in a half-float Embedding rounds the ids.",
    ("keras.src.models.sequential:Sequential.build",),
)
LOSS_CALL = Patch(
    "A loss that was given no dtype rounds float64 outputs to float32.",
    (
        "keras.src.losses.loss:Loss.__call__",
        "keras.src.trainers.compile_utils:CompileLoss.__call__",
    ),
)
METRIC_UPDATE = Patch(
    "It rounds float64 outputs to float32 before it subtracts the targets.",
    ("keras.src.metrics.regression_metrics:RootMeanSquaredError.update_state",),
)
LOSS_DTYPE = Patch("The other half of LOSS_CALL.", ("keras.src.losses.loss:Loss.dtype",))
IS_TRACING = Patch(
    "AugMix asks before it reads a value, and Keras knows only JAX's tracers.",
    ("keras.src.utils.jax_utils:is_in_jax_tracing_scope",),
)
INPUT_SHAPE = Patch(
    "Checking a layer's input takes each extent as an int. Only JAX's and torch's may stay open.",
    ("keras.src.layers.input_spec:standardize_shape",),
)
HIDDEN_FRAMES = Patch(
    "Keras leaves its own layers and loops out of tracebacks, so that the user's lines stand out.",
    ("keras.src.utils.traceback_utils:_EXCLUDED_PATHS",),
)
TENSORFLOW = Patch(
    "Keras imports TensorFlow, which takes seconds, to ask whether a list is a TensorShape.",
    ("keras.src.backend.common.standardization:tf",),
)
DELETE_VARIABLE = Patch(
    "It collects all garbage for each deleted variable, which is most of the time of quantize.",
    ("keras.src.layers.layer:Layer.__delattr__",),
)
RUN_GRAPH = Patch(
    "A functional model's call has no hook, at which an eager one could be compiled.",
    ("keras.src.ops.function:Function._run_through_graph",),
)
EXPORT = Patch(
    "Export knows its backends by name, and refuses the others.",
    ("keras.src.models.model:Model.export",),
)
TIME_DISTRIBUTED = Patch(
    "It writes out every step of a length that it can see, which an export must leave open.",
    ("keras.src.layers.rnn.time_distributed:TimeDistributed.call",),
)
PLACE_CROP = Patch(
    "It takes an image's height and width as plain floats, so each size would be traced again.",
    _in_layers("image_preprocessing.random_crop", "RandomCrop", "get_random_transformation"),
)
QUANTIZE = Patch(
    "The process would keep the memory of the float weights.",
    ("keras.src.models.model:Model.quantize",),
)
EXTRACT_PATCHES = Patch(
    "It convolves with an identity matrix, whose zeros spread a NaN or an infinity over a patch.",
    ("keras.src.ops.image:_extract_patches_2d",),
)
EXTRACT_VOLUMES = Patch(
    "The same, in three dimensions.", ("keras.src.ops.image:_extract_patches_3d",)
)
RECONSTRUCT_PATCHES = Patch(
    "The same, on the way back.", ("keras.src.ops.image:_reconstruct_overlapping_patches",)
)
EMBED = Patch(
    "It casts ids to int32, which makes 0 of NaN and wraps large unsigned ones into range.",
    ("keras.src.layers.core.embedding:Embedding.call",),
)
EMBED_QUANTIZED = Patch(
    "The same, for a quantized table.",
    (
        "keras.src.quantizers.modes.int8:Int8Strategy._call_lookup",
        "keras.src.quantizers.modes.int4.lookup:Int4LookupHandlers._call_lookup",
    ),
)
R2_UPDATE = Patch(
    "It sums the targets' squares, which cancel if the targets have a large offset.",
    ("keras.src.metrics.regression_metrics:R2Score.update_state",),
)
R2_RESULT = Patch(
    "The adjusted score reads a variable in an `if`, which a compiled step cannot do.",
    ("keras.src.metrics.regression_metrics:R2Score.result",),
)
MAKE_IOU = Patch(
    "It counts in int32, which truncates sample weights and overflows on 8,192 images of 512x512.",
    ("keras.src.metrics.iou_metrics:_IoUBase.__init__",),
)
UPDATE_IOU = Patch(
    "Keras's warning of float weights goes with int32, but other backends still truncate them.",
    ("keras.src.metrics.iou_metrics:_IoUBase.update_state",),
)
CONFUSION_MATRIX = Patch(
    "In float32, its one running sum for each cell would drift on a large batch.",
    ("keras.src.metrics.iou_metrics:confusion_matrix",),
)
NORMALIZE = Patch(
    "Its squares overflow, in float16 at a length of 256, where its epsilon's square is 0 too.",
    ("keras.src.ops.nn:_normalize",),
)
NORMALIZE_GROUPS = Patch(
    "Its gradient would sum the whole input three times, each time over other axes.",
    ("keras.src.layers.normalization.group_normalization:GroupNormalization._apply_normalization",),
)
CLIP_GRADIENTS = Patch(
    "The square of a norm beyond 2e19 overflows, and gradients become 0 or NaN.",
    ("keras.src.optimizers.base_optimizer:BaseOptimizer._clip_gradients",),
)
SSIM = Patch(
    "Its variances cancel at a large offset, and it truncates the score of integer images.",
    ("keras.src.ops.image:_ssim",),
)
SSIM_DTYPE = Patch("The other half of SSIM.", ("keras.src.ops.image:SSIM.compute_output_spec",))
DISCRETIZATION_DTYPE = Patch(
    "A float64 layer rounds its input to float32.",
    _in_layers("discretization", "Discretization", "input_dtype"),
)
LOSS_OPS = Patch(
    "Losses' functions truncate targets to the dtype of integer predictions, whose squares wrap.",
    ("keras.src.losses.losses:ops",),
)

# Once KerasHub is imported. Their wrappers are in `hub`.
SAVE_LAYER = Patch(
    "LoRA is rounded into a quantized weight, which loses most of a fine-tune.",
    ("keras.src.layers.layer:Layer._save_serialized_variables",),
)
LOAD_LAYER = Patch(
    "Only the weights' file knows of LoRA, and of what a description leaves out.",
    ("keras.src.layers.layer:Layer._load_serialized_variables",),
)
FIND_POLICY = Patch(
    "Each look at a norm's dtype tries every quantized layer's path as a regular expression.",
    ("keras.src.dtype_policies.dtype_policy_map:DTypePolicyMap.__getitem__",),
)
SKIPPED_ATTRIBUTES = Patch(
    "It reads its cache under another key than it writes, so it makes a layer for each one loaded.",
    ("keras.src.saving.saving_lib:get_attr_skipset",),
)
HUB_LOAD_TASK = Patch(
    "Python's collector takes a sixth of a load, and finds nothing.",
    ("keras_hub.src.utils.preset_utils:KerasPresetLoader.load_task",),
)
HUB_ENABLE_LORA = Patch(
    "A model that was loaded with LoRA's factors goes on training them.",
    ("keras_hub.src.models.backbone:Backbone.enable_lora",),
)
HUB_GENERATE = Patch(
    "It runs a prompt at the whole max_length, cuts a longer one, and doubles a start token.",
    ("keras_hub.src.models.causal_lm:CausalLM.generate",),
)
HUB_CONVERT_SETTINGS = Patch(
    "It drops the norms' epsilon, and settings that it has no layers for.",
    tuple(
        f"keras_hub.src.utils.transformers.convert_{family}:convert_backbone_config"
        for family in (
            "llama3",
            "gpt2",
            "mistral",
            "mixtral",
            "qwen",
            "qwen_moe",
            "qwen3",
            "qwen3_moe",
            "smollm3",
        )
    ),
)
HUB_LLAMA_CONFIG = Patch(
    "It leaves out whether the embeddings are tied.",
    ("keras_hub.src.models.llama.llama_backbone:LlamaBackbone.get_config",),
)
HUB_MAKE_LLAMA = Patch(
    "A file that was saved without that has it decided by its weights.",
    ("keras_hub.src.models.llama.llama_backbone:LlamaBackbone.__init__",),
)
HUB_BACKBONE_CONFIG = Patch(
    "It leaves out the float dtype of a quantized model.",
    ("keras_hub.src.models.backbone:Backbone.get_config",),
)
HUB_BACKBONE_ARGUMENTS = Patch(
    "Loading a preset forgets which layers are quantized.",
    ("keras_hub.src.utils.preset_utils:PresetLoader.get_backbone_kwargs",),
)
HUB_CONVERT_TOKENIZER = Patch(
    "It splits every model's text as Llama 3 does, and drops the chat template.",
    ("keras_hub.src.utils.transformers.preset_loader:TransformersPresetLoader.load_tokenizer",),
)
HUB_SAVE_ASSETS = Patch(
    "Those are saved with the vocabulary.",
    (
        "keras_hub.src.tokenizers.byte_pair_tokenizer:BytePairTokenizer.save_assets",
        "keras_hub.src.tokenizers.sentence_piece_tokenizer:SentencePieceTokenizer.save_assets",
    ),
)
HUB_LOAD_ASSETS = Patch(
    "They are loaded with it.",
    (
        "keras_hub.src.tokenizers.byte_pair_tokenizer:BytePairTokenizer.load_assets",
        "keras_hub.src.tokenizers.sentence_piece_tokenizer:SentencePieceTokenizer.load_assets",
    ),
)
HUB_FETCH_ASSETS = Patch(
    "They are downloaded with it.",
    ("keras_hub.src.tokenizers.tokenizer:Tokenizer.load_preset_assets",),
)
HUB_TOKENIZER_CONFIG = Patch(
    "Llama 3's tokenizer, which other models use too, leaves out its start and end tokens.",
    ("keras_hub.src.tokenizers.byte_pair_tokenizer:BytePairTokenizer.get_config",),
)
HUB_MAKE_TOKENIZER = Patch(
    "When it is loaded, it looks for Llama's special tokens in any vocabulary.",
    ("keras_hub.src.models.llama3.llama3_tokenizer:Llama3Tokenizer.__init__",),
)
HUB_SAVE_LORA = Patch(
    "It writes into the file that it replaces. See `saving`.",
    ("keras_hub.src.models.backbone:Backbone.save_lora_weights",),
)
HUB_SAVE_FOLDER = Patch(
    "A save that fails halfway would leave a folder with parts of two models.",
    (
        "keras_hub.src.models.task:Task.save_to_preset",
        "keras_hub.src.models.backbone:Backbone.save_to_preset",
        "keras_hub.src.models.preprocessor:Preprocessor.save_to_preset",
        "keras_hub.src.tokenizers.tokenizer:Tokenizer.save_to_preset",
        "keras_hub.src.layers.preprocessing.audio_converter:AudioConverter.save_to_preset",
        "keras_hub.src.layers.preprocessing.image_converter:ImageConverter.save_to_preset",
        "keras_hub.src.layers.preprocessing.video_converter:VideoConverter.save_to_preset",
        "keras_hub.src.models.causal_lm:CausalLM.export_to_transformers",
        "keras_hub.src.models.backbone:Backbone.export_to_transformers",
        "keras_hub.src.models.causal_lm_preprocessor:CausalLMPreprocessor.export_to_transformers",
        "keras_hub.src.tokenizers.tokenizer:Tokenizer.export_to_transformers",
    ),
)
HUB_EXPORT_BACKEND = Patch(
    "The exporter knows its backends by name.",
    ("keras_hub.src.utils.transformers.export.hf_exporter:keras",),
)
HUB_EXPORT_BACKBONE = Patch(
    "It writes a quantized layer's codes without their scales.",
    ("keras_hub.src.utils.transformers.export.hf_exporter:export_backbone",),
)
HUB_EXPORT_TOKENIZER = Patch(
    "It writes no chat template, and Llama 3's way to split text.",
    ("keras_hub.src.utils.transformers.export.hf_exporter:export_tokenizer",),
)
HUB_INTERPOLATE = Patch(
    "Depth Anything's resizing knows its backends by name.",
    ("keras_hub.src.models.depth_anything.interpolate:interpolate",),
)

# Tables and text without TensorFlow. `preprocessing.install` applies these.
ASK_FOR_TENSORFLOW = Patch(
    "The constructors refuse to run without TensorFlow.",
    (
        "keras.src.layers.preprocessing.string_lookup:tf",
        "keras.src.layers.preprocessing.integer_lookup:tf",
        "keras.src.layers.preprocessing.text_vectorization:tf",
        "keras.src.layers.preprocessing.hashing:tf",
        "keras.src.layers.preprocessing.hashed_crossing:tf",
    ),
)
SERIALIZED_SHAPES = Patch(
    "Saving imports TensorFlow, which takes seconds, to ask whether a value is one of its own.",
    ("keras.src.saving.serialization_lib:tf",),
)
LOOKUP_BOOKKEEPING = Patch(
    "A lookup keeps its dtypes, counts and weights in TensorFlow's objects.",
    ("keras.src.layers.preprocessing.index_lookup:tf",),
)
LOOKUP_METHODS = Patch(
    "They count and find tokens in TensorFlow.",
    _in_layers("string_lookup", "StringLookup", "call")
    + _in_layers("integer_lookup", "IntegerLookup", "call")
    + _in_layers(
        "index_lookup",
        "IndexLookup",
        "call adapt update_state finalize_state reset_state get_vocabulary set_vocabulary "
        "vocabulary_size _lookup_table_from_tokens _uninitialized_lookup_table",
    ),
)
LOOKUP_FILES = Patch(
    "They use TensorFlow's files, and change a vocabulary whose tokens have line breaks.",
    _in_layers("text_vectorization", "TextVectorization", "get_config")
    + _in_layers(
        "index_lookup",
        "IndexLookup",
        "get_config save_assets load_assets save_own_variables _lookup_table_from_file",
    ),
)
TEXT_METHODS = Patch(
    "They split text in TensorFlow.",
    _in_layers("text_vectorization", "TextVectorization", "call adapt update_state"),
)
HASHING_METHODS = Patch(
    "They hash in TensorFlow.",
    _in_layers("hashing", "Hashing", "call")
    + _in_layers("hashed_crossing", "HashedCrossing", "call"),
)
ADAPT_NUMBERS = Patch(
    "They ask TensorFlow what the data is, take no tables, and sum in float32.",
    _in_layers("normalization", "Normalization", "adapt")
    + _in_layers("discretization", "Discretization", "adapt"),
)
SUMMARIZE_BINS = Patch(
    "It copies a float32 array twice before the copy that it sorts.",
    _in_layers("discretization", "Discretization", "update_state"),
)
FEATURE_SPACE = Patch(
    "They turn every column into a TensorFlow tensor.",
    _in_layers("feature_space", "FeatureSpace", "adapt __call__"),
)
LOADERS = Patch(
    "Unless told otherwise, they make `tf.data` datasets, even with no TensorFlow installed.",
    (
        "keras.src.utils.audio_dataset_utils:audio_dataset_from_directory",
        "keras.src.utils.image_dataset_utils:image_dataset_from_directory",
        "keras.src.utils.text_dataset_utils:text_dataset_from_directory",
        "keras.src.utils.text_dataset_utils:_path_to_string_content_grain",
        "keras.src.utils.timeseries_dataset_utils:_timeseries_dataset_tf",
        "keras.src.utils.dataset_utils:split_dataset",
    ),
)


class IfImported(LazyModule):
    @property
    def available(self) -> bool:
        return self.name in sys.modules and super().available


def _is_traced(original: Any, x: Any = None) -> bool:
    """With no `x`, Keras asks whether state would be lost, and it never is."""
    return isinstance(x, Tensor) and x.traced_by is not None


def apply_to_keras() -> None:
    IS_TRACING.wrap(_is_traced)
    TENSORFLOW.replace(lambda original: IfImported("tensorflow"))
