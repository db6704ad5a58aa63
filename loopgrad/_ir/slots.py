"""Names for the inputs and outputs of steps. They only have to differ: nothing reads a meaning from one."""

import tensorflow as tf

# The position of the step's first slice.
INDEX = "index"
# A loop's length, and its short chunk's size, where they are not known while tracing.
LENGTH, SIZE = "length", "size"
# The number of the replica that runs a share of the steps.
REPLICA = "replica"
# The index of a segment's first step, and that of a loop's last.
FIRST, LAST = "first", "last"
# The index of the step at which a pass of derivatives starts.
ORIGIN = "origin"
# Whether the shapes of this call are among the few that the loop is compiled for.
USE_XLA = "admitted"
# Whether a `while_loop` takes another step.
CONDITION = "condition"


def key_slot(seeds: tuple[int, int] | None) -> str:
    """The call's random key for the ops that were given these seeds, or none."""
    return f"key{seeds or ''}"


def stream_slot(seeds: tuple[int, int] | None, site: int) -> str:
    """Name the key of the counted draws that were given these seeds, or of the one at this site."""
    return f"stream{seeds or site}"


def rows_slot(slot: str) -> str:
    """Name the vector whose gradient counts how often the steps gather each row of an input."""
    return f"{slot} rows"


def later_slot(slot: str) -> str:
    """Name a variable's value at the time of the gradient, which is what a custom gradient reads."""
    return f"{slot} later"


def log_slot(site: int) -> str:
    """The results that a stored op has had."""
    return f"log{site}"


def kept_slot(site: int, spec: tf.TensorSpec) -> str:
    """What `keep` was given there. A short chunk's may have another shape."""
    return f"kept{site} {spec.dtype.name}{spec.shape.as_list()}"


def cursor_slot(site: int) -> str:
    """How many of them lie before this step."""
    return f"cursor{site}"
