"""The objects of Keras whose attributes a compiled function follows."""

from keras.src.backend import config
from keras.src.callbacks import Callback
from keras.src.constraints import Constraint
from keras.src.initializers import Initializer
from keras.src.losses import Loss
from keras.src.metrics import Metric
from keras.src.ops.operation import Operation
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.optimizers.schedules.learning_rate_schedule import LearningRateSchedule
from keras.src.regularizers import Regularizer
from keras.src.utils.config import Config

from gingham.transforms import changes
from keras_gingham.src.layer import BackendLayer
from keras_gingham.src.variable import Variable

_BOOKKEEPING = (
    *("history", "stop_training", "stop_evaluating", "stop_predicting", "_initial_epoch"),
    *("train_function", "test_function", "predict_function", "generate_function", "_gingham"),
    *("built", "_called", "_path", "_parent_path", "_jit_compile", "_loaded_initial_epoch"),
    *("_losses", "_loss_ids", "_losses_override", "_compiled_trainable_state"),
    *("_build_shapes_dict", "_inbound_nodes", "_outbound_nodes", "keras_tensors"),
)


def watch_keras() -> None:
    changes.watch(
        *(Operation, SymbolicArguments, Loss, Metric, Regularizer, Constraint, Initializer),
        *(BaseOptimizer, LearningRateSchedule, Callback, Config),
        announcing=(BackendLayer, Variable, SymbolicArguments),  # The last never changes.
        bookkeeping=_BOOKKEEPING,
        settings=[(config, "_EPSILON"), (config, "_IMAGE_DATA_FORMAT")],
    )
