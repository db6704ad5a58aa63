"""`loopgrad.keras.RNN`."""

import os
from typing import Any

import keras

from loopgrad._api.options import parsed_offload
from loopgrad.keras import _effects
from loopgrad.keras._backend import require_tensorflow
from loopgrad.keras._steps import Steps


@keras.saving.register_keras_serializable(package="loopgrad")
class RNN(keras.layers.RNN):
    """`keras.layers.RNN`, storing only a few states for the gradient.

    Examples:
      >>> import keras
      >>> layer = loopgrad.keras.RNN(keras.layers.LSTMCell(8), checkpoints=4)
      >>> layer(tf.ones([2, 100, 3])).shape
      TensorShape([2, 8])

    The other arguments, the weights and the results are those of `keras.layers.RNN`. `unroll` is accepted
    so that configurations carry over, but the loop is never unrolled.

    Args:
      checkpoints: The most states to store, "all" for one a step, or "auto".
      memory_limit: A bound on the loop's working memory, in bytes or as text such as "256MB".
      offload: "host" or a directory, to which the stored states go. Only those of one segment stay.
    """

    def __init__(
        self,
        cell: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        *,
        checkpoints: int | str = "auto",
        memory_limit: int | str | None = None,
        offload: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow("RNN")
        super().__init__(
            cell,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            zero_output_for_mask=zero_output_for_mask,
            **kwargs,
        )
        self.checkpoints = checkpoints
        self.memory_limit = memory_limit
        # A path object is always a directory, even one named "host".
        parsed = parsed_offload(offload)
        self.offload = parsed and (offload if isinstance(offload, str) else parsed.directory)
        if offload is not None:
            self.supports_jit = False  # So that Keras does not choose XLA by itself.

    def _maybe_config_dropout_masks(self, *args: Any, **kwargs: Any) -> None:
        # To draw their masks, Keras calls stacked cells before the loop. That is not a step with a loss.
        with _effects.withheld(self) as effects:
            super()._maybe_config_dropout_masks(*args, **kwargs)
        _effects.apply_updates(effects.updates)

    def inner_loop(self, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        options = {
            "checkpoints": self.checkpoints,
            "memory_limit": self.memory_limit,
            "offload": self.offload,
        }
        return Steps(self, initial_state, training, options).run(sequences, mask)

    def get_config(self) -> dict[str, Any]:
        options = {"checkpoints": self.checkpoints, "memory_limit": self.memory_limit}
        return super().get_config() | options | ({"offload": self.offload} if self.offload else {})
