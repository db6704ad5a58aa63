"""TensorFlow's global settings and scopes, and which of its functions have led to a call."""

import contextlib
import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.tf_private.names import private

ag_ctx = private("autograph.core.ag_ctx", "ControlStatusCtx Status")
autograph = private("autograph.impl.api", "convert autograph_artifact")
parser = private("autograph.pyct.parser", "parse_entity")
config = private("framework.config", "is_op_determinism_enabled")
eager = private(
    "eager.context",
    "context Context.op_callbacks Context.add_op_callback Context.remove_op_callback Context.device_name",
)
# What TensorFlow's operators ask before they promote dtypes as NumPy does.
_PROMOTIONS = ("is_auto_dtype_conversion_enabled", "is_numpy_style_type_promotion")
ops = private("framework.ops", " ".join(["get_dtype_conversion_mode PromoMode", *_PROMOTIONS]))
pfor = private("ops.parallel_for.control_flow_ops", "_pfor_impl")
custom_gradient = private("ops.custom_gradient", "_graph_mode_decorator")
VECTORIZER = pfor._pfor_impl.__code__
# Whether a function is being traced for a SavedModel.
is_exporting = private("saved_model.save_context", "in_save_context").in_save_context


def frame_of(function: Any) -> Any:
    """Find the frame of `function`, if it has led to this call."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame for frame in frames if frame.f_code is function.__code__), None)


def is_vectorizing() -> bool:
    """Whether `tf.vectorized_map` or a Jacobian will rewrite the ops being made."""
    return frame_of(pfor._pfor_impl) is not None


def was_vectorizing(op: tf.Operation) -> bool:
    """The same, for an op that has been made."""
    return _was_made_in(pfor._pfor_impl, op)


def is_under_custom_gradient() -> bool:
    """Whether the ops being made belong to the forward function of a `tf.custom_gradient`."""
    return frame_of(custom_gradient._graph_mode_decorator) is not None


def was_under_custom_gradient(op: tf.Operation) -> bool:
    """The same, for an op that has been made."""
    return _was_made_in(custom_gradient._graph_mode_decorator, op)


def _was_made_in(function: Any, op: tf.Operation) -> bool:
    return any(frame.name == function.__name__ for frame in op.traceback or ())


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Hide this thread's ops from `tf.debugging.enable_check_numerics` and its like."""
    callbacks = list(eager.context().op_callbacks)
    for callback in callbacks:
        eager.context().remove_op_callback(callback)
    try:
        yield
    finally:
        for callback in callbacks:
            eager.context().add_op_callback(callback)


@functools.cache
def _make_promotion_local() -> None:
    """The setting is global, so turning it off for a while would turn it off for other threads too."""
    for name in _PROMOTIONS:
        setattr(ops, name, lambda is_set=getattr(ops, name): context.now().promotes and is_set())  # noqa: B008


@contextlib.contextmanager
def promotion(as_set: bool) -> Iterator[None]:
    """Whether `experimental_enable_numpy_behavior` counts: it does for users' code, not for loopgrad's."""
    if ops.get_dtype_conversion_mode() != ops.PromoMode.OFF:
        _make_promotion_local()
    with context.changed(promotes=as_set):
        yield


def own_code(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a public function: neither AutoGraph nor NumPy's promotion rules apply to it."""
    return tf.autograph.experimental.do_not_convert(promotion(False)(fn))


def without_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Keep AutoGraph from converting `fn`. Unlike `do_not_convert`, this leaves it on for what `fn` calls."""
    return autograph.autograph_artifact(lambda *args, **kwargs: fn(*args, **kwargs))


def current_device() -> str:
    """What the enclosing `tf.device` scopes ask for, which may be nothing."""
    return eager.context().device_name if tf.executing_eagerly() else tf.no_op().device


_sources: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _has_source(fn: Any) -> bool:
    code = getattr(fn, "__code__", fn)
    if code not in _sources:
        _sources[code] = False
        with contextlib.suppress(Exception):  # AutoGraph, too, takes any failure here to mean no.
            _sources[code] = bool(parser.parse_entity(fn, future_features=()))
    return _sources[code]


def users_code(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under AutoGraph and the promotion rules, although `own_code` calls it."""
    if getattr(fn, "__name__", "") == "<lambda>" and not _has_source(fn):
        # As AutoGraph would leave it, but with no warning: two lambdas often share a line.
        return promotion(True)(fn)
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converting = autograph.convert(recursive=True, user_requested=False, conversion_ctx=enabled)
    return promotion(True)(converting(fn))


def switches() -> tuple[Any, ...]:
    """TensorFlow's global settings that change which ops a function or a gradient is traced to."""
    callbacks = tuple(eager.context().op_callbacks)
    return config.is_op_determinism_enabled(), ops.get_dtype_conversion_mode(), callbacks
