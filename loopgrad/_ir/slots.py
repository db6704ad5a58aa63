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
# Whether the shapes of this call are among the few that the loop is compiled for.
ADMITTED = "admitted"
# Whether a `while_loop` takes another step.
CONDITION = "condition"


def key_slot(seeds: tuple[int, int] | None) -> str:
    """The call's random key for the ops that were given these seeds, or none."""
    return f"key{seeds or ''}"


def log_slot(site: int) -> str:
    """The results that a stored op has had."""
    return f"log{site}"


def kept_slot(site: int, spec: tf.TensorSpec) -> str:
    """What `keep` was given there. A short chunk's may have another shape."""
    return f"kept{site} {spec.dtype.name}{spec.shape.as_list()}"


def cursor_slot(site: int) -> str:
    """How many of them lie before this step."""
    return f"cursor{site}"
