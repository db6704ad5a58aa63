"""Where checkpoints cannot leave working memory."""

from loopgrad._base import tf_private
from loopgrad._base.errors import LoopgradValueError, UnsupportedError
from loopgrad._planning.offload import Offload


class OffloadError(UnsupportedError, LoopgradValueError):
    """The user's own option cannot be met, so `convert` too raises it."""


def refuse_where_impossible(offload: Offload) -> None:
    """For a loop that is called now."""
    if tf_private.in_xla_context():
        raise OffloadError(
            "offload cannot work inside a function with jit_compile=True, since XLA cannot stop to move a "
            "checkpoint. Leave that out, or pass jit_compile=False to Keras's compile: the loop's steps are "
            "compiled all the same."
        )
    if tf_private.is_vectorizing():
        raise OffloadError(
            "A loop with offload cannot be vectorized. Use loopgrad.map_loop in place of tf.vectorized_map, "
            "or pass experimental_use_pfor=False to the Jacobian."
        )
    reason = f"A SavedModel cannot keep a loop's checkpoints {offload}. Export the function without offload."
    if tf_private.is_exporting():
        raise OffloadError(reason)
    tf_private.refuse_export([reason])
