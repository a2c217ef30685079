"""Sparse, half-precision-safe gradient transformations for JAX and optax."""

import typing

from optaxx import flags, interop, losses, recipes
from optaxx._arguments import left_to_optax
from optaxx._gradients.accumulation import accumulate
from optaxx._gradients.microbatch_mean import microbatch_mean
from optaxx._gradients.sparse.collectives import pmean
from optaxx._gradients.sparse.value_and_grad import sparse_value_and_grad
from optaxx._groups.freezing import train_only
from optaxx._groups.param_groups import param_groups
from optaxx._groups.per_layer import per_layer
from optaxx._monitoring.explanation.explain import explain
from optaxx._monitoring.leaf_norms import leaf_norms, track_leaf_norms
from optaxx._monitoring.metrics import metrics, trust_ratios
from optaxx._monitoring.plateau import Plateau, scale_on_plateau
from optaxx._monitoring.stopping import EarlyStopping, StopReason
from optaxx._monitoring.summary import summary
from optaxx._precision.compact import compact_state
from optaxx._precision.guards.loss_scale import dynamic_loss_scale, scale_loss
from optaxx._precision.guards.skipping import skip_nonfinite
from optaxx._precision.guards.spikes import skip_spikes
from optaxx._precision.master import master_weights, stochastic_rounding
from optaxx._rules.adagrad import scale_by_adagrad
from optaxx._rules.adam import scale_by_adam
from optaxx._rules.adamax import scale_by_adamax
from optaxx._rules.clipping import clip_by_global_norm, clip_by_norm, clip_by_value
from optaxx._rules.decay import add_decay
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.momentum import scale_by_momentum
from optaxx._rules.muon import scale_by_muon
from optaxx._rules.optimizers.adam import adam, adamax, adamw, radam
from optaxx._rules.optimizers.descent import adagrad, sgd, sparse_momentum
from optaxx._rules.optimizers.lamb import lamb
from optaxx._rules.optimizers.muon import muon
from optaxx._rules.radam import scale_by_radam
from optaxx._rules.schedules import warmup_schedule
from optaxx._rules.trust_ratio import scale_by_trust_ratio
from optaxx._sparse.deferred.catch_up import catch_up
from optaxx._sparse.deferred.optimizers import deferred_adam, deferred_momentum
from optaxx._sparse.layouts import table_layouts
from optaxx._sparse.lazy.wrapper import lazy
from optaxx._sparse.reset_rows import reset_rows
from optaxx._state.classes import Progress, StoppingState
from optaxx._state.placement import state_shardings
from optaxx._state.sharding import replicated, shard_state
from optaxx._steps.step_in_backward import step_in_backward
from optaxx._steps.train_step import train_step
from optaxx._tables.embedding_bag import embedding_bag
from optaxx._tables.indexed_slices import IndexedSlices
from optaxx._trees.masks import Mask
from optaxx._types import Scalar
from optaxx._weights.averaging import average_weights, averaged_weights
from optaxx._weights.lookahead import lookahead
from optaxx._weights.pruning import apply_pruning, prune
from optaxx._weights.saving import get_master_weights, set_master_weights

__version__ = "0.3.0"

if not typing.TYPE_CHECKING:  # A type checker would take any name to exist.
    __getattr__ = left_to_optax(__name__)

__all__ = [
    "EarlyStopping",
    "IndexedSlices",
    "Mask",
    "Plateau",
    "Progress",
    "Scalar",
    "StopReason",
    "StoppingState",
    "accumulate",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "add_decay",
    "apply_pruning",
    "average_weights",
    "averaged_weights",
    "catch_up",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "compact_state",
    "deferred_adam",
    "deferred_momentum",
    "dynamic_loss_scale",
    "embedding_bag",
    "explain",
    "flags",
    "get_master_weights",
    "interop",
    "lamb",
    "lazy",
    "leaf_norms",
    "lookahead",
    "losses",
    "master_weights",
    "metrics",
    "microbatch_mean",
    "muon",
    "param_groups",
    "per_layer",
    "pmean",
    "prune",
    "radam",
    "recipes",
    "replicated",
    "reset_rows",
    "scale_by_adagrad",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_learning_rate",
    "scale_by_momentum",
    "scale_by_muon",
    "scale_by_radam",
    "scale_by_trust_ratio",
    "scale_loss",
    "scale_on_plateau",
    "set_master_weights",
    "sgd",
    "shard_state",
    "skip_nonfinite",
    "skip_spikes",
    "sparse_momentum",
    "sparse_value_and_grad",
    "state_shardings",
    "step_in_backward",
    "stochastic_rounding",
    "summary",
    "table_layouts",
    "track_leaf_norms",
    "train_only",
    "train_step",
    "trust_ratios",
    "warmup_schedule",
]
