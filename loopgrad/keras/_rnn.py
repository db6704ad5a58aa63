"""A recurrent layer's time steps as one `scan`, for `loopgrad.keras.RNN` and for `keras.convert`."""

import inspect
import os
from typing import Any

import keras
import tensorflow as tf

from loopgrad._api.options import parsed_offload
from loopgrad._api.scan import scan
from loopgrad.keras import _effects
from loopgrad.keras._stock import require_tensorflow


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
        flags = return_sequences, return_state, go_backwards, stateful, unroll, zero_output_for_mask
        super().__init__(cell, *flags, **kwargs)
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
        options = {name: getattr(self, name) for name in ("checkpoints", "memory_limit", "offload")}
        return Steps(self, initial_state, training, options).run(sequences, mask)

    def get_config(self) -> dict[str, Any]:
        options = {"checkpoints": self.checkpoints, "memory_limit": self.memory_limit}
        return super().get_config() | options | ({"offload": self.offload} if self.offload else {})


class _OutputIsNoStateError(Exception):
    """The traced cell's output is not the state that it was in the trial call."""


class Steps:
    """One call of an RNN layer. `options` are for `scan`."""

    def __init__(self, layer: Any, initial_state: Any, training: Any, options: dict[str, Any]) -> None:
        self.layer, self.initial_state, self.options = layer, tuple(initial_state), options
        cell = layer.cell
        has_training = isinstance(cell, keras.Layer) and "training" in inspect.signature(cell.call).parameters
        self.cell_kwargs = {"training": training} if has_training else {}

    def run(self, sequences: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """Return what `inner_loop` does, and add the sum of the cell's losses to the layer's."""
        layer, states, mask = self.layer, tf.nest.flatten(self.initial_state), tf.nest.flatten(mask)[0]
        over = {"input": _swap_batch_and_time(sequences)}
        if mask is not None:
            over["mask"] = over["shown"] = _swap_batch_and_time(tf.cast(mask, tf.bool))
            if not layer.zero_output_for_mask:
                # A masked step repeats the last output, or gives zeros while there has been none.
                over["shown"] = tf.cumsum(tf.cast(over["mask"], tf.int32), reverse=layer.go_backwards) > 0

        # Keras too calls the cell once to learn its output's shape, so seed generators stay in step.
        output, new_states, effects = self._call_cell(sequences[:, 0], states, {})
        loss_dtype = tf.float64 if layer.compute_dtype == "float64" else tf.float32
        losses = [tf.zeros([], loss_dtype)] if effects.losses else []

        # The carry needs the output only if a later step or the result repeats it. It is usually there
        # already, as a state, and a second copy would enlarge every checkpoint.
        repeats = not layer.return_sequences or (mask is not None and not layer.zero_output_for_mask)
        position = next((i for i, state in enumerate(new_states) if repeats and state is output), None)
        try:
            held = [*states, tf.zeros_like(output)] if repeats and position is None else states
            carry, outputs = self._scan((held, losses, effects.updates), over, position)
        except _OutputIsNoStateError:
            held, position = [*states, tf.zeros_like(output)], None
            carry, outputs = self._scan((held, losses, effects.updates), over, position)
        held, losses, updates = carry
        _effects.apply_updates(updates)

        if layer.return_sequences:
            output = _swap_batch_and_time(tf.reverse(outputs, [0]) if layer.go_backwards else outputs)
        else:
            output = held[-1 if position is None else position]
            if mask is not None:
                output = _where(over["shown"][0 if layer.go_backwards else -1], output, tf.zeros_like(output))
        layer.add_loss(losses)
        # Keras picks the first or the second by `return_sequences`.
        return output, output, tf.nest.pack_sequence_as(self.initial_state, held[: len(states)])

    def _call_cell(
        self, inputs: tf.Tensor, states: list[tf.Tensor], updates: dict[int, tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor], _effects.Effects]:
        nested = tf.nest.pack_sequence_as(self.initial_state, states)
        with _effects.withheld(self.layer) as effects:
            _effects.apply_updates(updates)
            output, new_states = self.layer.cell(inputs, nested, **self.cell_kwargs)
        return output, tf.nest.flatten(new_states), effects

    def _scan(self, init: Any, over: dict[str, tf.Tensor], position: int | None) -> tuple[Any, Any]:
        """The carry is (held, losses, updates). `held` is the states, and then the output if it has room.

        `position` says which state is also the output.
        """
        layer, count = self.layer, len(tf.nest.flatten(self.initial_state))

        @tf.autograph.experimental.do_not_convert
        def step(carry: Any, now: dict[str, tf.Tensor]) -> tuple[Any, Any]:
            before, losses, updates = carry
            output, held, effects = self._call_cell(now["input"], before[:count], updates)
            if position is not None and held[position] is not output:
                raise _OutputIsNoStateError
            if len(before) > count:
                held = [*held, output]
            if "mask" in now:
                held = [_where(now["mask"], new, old) for new, old in zip(held, before, strict=True)]
                if position is not None or len(before) > count:
                    output = held[-1 if position is None else position]
                output = _where(now["shown"], output, tf.zeros_like(output))
            for _, loss in effects.losses:
                losses = [losses[0] + tf.reduce_sum(tf.cast(loss, losses[0].dtype))]
            return (held, losses, effects.updates), output if layer.return_sequences else None

        return scan(step, init, over, reverse=bool(layer.go_backwards), name=layer.name, **self.options)


def _swap_batch_and_time(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def _where(mask: tf.Tensor, chosen: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """`tf.where`, for a mask of the leading axes."""
    while mask.shape.rank < chosen.shape.rank:
        mask = mask[..., None]
    return tf.where(mask, chosen, other)
