"""Finds the conversion that applies to the ops being traced, if one does."""

import inspect
import itertools
import traceback

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.notes import Mark, Note
from loopgrad._base.tf_private import tf_functions, tf_settings, tf_tapes
from loopgrad._convert.conversion import Conversion
from loopgrad._planner.call_sites import Left

# On a graph: the conversions that enclose the running code, the innermost last.
CONVERSIONS = Note[list[Conversion]]()
# Such a loop is converted only if TensorFlow could not vectorize its gradient.
UNLESS_NEEDED = Left("It is vectorized together with its gradient.")
_WALKERS = {"gradients", "hessians"}


def nearest() -> Conversion | None:
    """Find the conversion of the nearest graph that has one. loopgrad's own loops are not converted."""
    graph = None if context.now().is_rewriting else tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith(Mark.KERNEL.value):
        if conversions := CONVERSIONS.of(graph):
            return conversions[-1]
        graph = getattr(graph, "outer_graph", None)
    return None


def current() -> Conversion | None:
    """Give the nearest conversion, unless it needs a tape and none is active."""
    conversion = nearest()
    return conversion if conversion and (not conversion.needs_tape or tf_tapes.tape_is_active()) else None


def for_loop() -> Conversion | None:
    """Give the conversion for a loop. In a whole script, a caller that names `gradients` counts as a tape.

    `tf.gradients` shows only afterwards which loops it needs, and a second trace could change seeded numbers.
    """
    if found := current():
        return found
    if (conversion := nearest()) is None or not conversion.is_unshared:
        return None
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = itertools.takewhile(lambda code: code is not tf_functions.traced.__code__, codes)
    is_named = (source.may_be_users(x.co_filename) and not _WALKERS.isdisjoint(x.co_names) for x in callers)
    return conversion if any(is_named) else None


def for_layer() -> Conversion | None:
    """Give the conversion that would take the loop of a recurrent layer."""
    return None if exemption() or context.now().is_plain else for_loop()


def exemption() -> Left | None:
    """Say why no loop that is traced now is to be converted."""
    if tf_settings.is_under_custom_gradient():
        return Left("It is under a custom gradient.")
    if not tf_settings.is_vectorizing():
        return None
    is_taped = tf_tapes.tape_is_active() and tf_tapes.has_tape_within(tf_settings.VECTORIZER)
    return UNLESS_NEEDED if is_taped else Left("It is vectorized, or serves to vectorize.")


def for_splitting() -> Conversion | None:
    """Give the conversion that will split and recompute the ops being made, if there is one."""
    conversion = current()
    return conversion if conversion and conversion.splits and not exemption() else None
