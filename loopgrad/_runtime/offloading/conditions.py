"""Says where checkpoints cannot leave working memory."""

from loopgrad._base.errors import LoopgradValueError, UnsupportedError, warn
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_xla
from loopgrad._runtime.offloading import files
from loopgrad._schedules.schedule import Offload


class OffloadError(UnsupportedError, LoopgradValueError):
    """The user's own option cannot be met, so `convert` too raises it."""


def refuse_where_impossible(offload: Offload) -> None:
    """Raise if a loop that is called now cannot offload."""
    if tf_xla.in_xla_context():
        raise OffloadError(
            "offload cannot work inside a function with jit_compile=True, since XLA cannot stop to move a "
            "checkpoint. Leave that out, or pass jit_compile=False to Keras's compile: the loop's steps are "
            "compiled all the same."
        )
    if tf_settings.is_vectorizing():
        raise OffloadError(
            "A loop with offload cannot be vectorized. Use loopgrad.map_loop in place of tf.vectorized_map, "
            "or pass experimental_use_pfor=False to the Jacobian."
        )
    reason = f"A SavedModel cannot keep a loop's checkpoints {offload}. Export the function without offload."
    if tf_settings.is_exporting():
        raise OffloadError(reason)
    tf_graphs.refuse_export([reason])


def usable(offload: Offload | None, needed: int = 0) -> Offload | None:
    """Give what a loop that is called now can have of `offload`. Raise if a directory will not do."""
    if offload and offload.directory:
        files.new_folder(offload.directory, needed).cleanup()
    elif offload and tf_settings.is_exporting():
        warn('A SavedModel cannot have offload="host", so its loop keeps all the checkpoints on its device.')
        return None
    return offload
