"""What becomes of each stateful op when a step runs again in the backward pass."""

import enum
import os

import tensorflow as tf

from loopgrad._errors import UnsupportedError
from loopgrad._tracing import draws, variables

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})
# The writes whose order does not matter.
INCREMENTS = frozenset(
    name.format(sign)
    for name in ("Assign{}VariableOp", "ResourceScatter{}", "ResourceScatterNd{}")
    for sign in ("Add", "Sub")
)


class Kind(enum.Enum):
    PURE = "runs again as it is"
    NESTED = "holds other ops"
    READ = "reads a variable's value"
    WRITE = "changes a variable's value"
    DRAW = "draws again from the same seed"
    STORED = "runs once, and its results are kept"
    ONCE = "runs once, and has no result to keep"
    REFUSED = "cannot be replayed"


_SAMPLERS = ("All", "FixedUnigram", "LearnedUnigram", "LogUniform", "ThreadUnsafeUnigram", "Uniform")
_SUMMARIES = ("", "Audio", "Histogram", "Image", "RawProto", "Scalar")
# These return their first input, which is all that is left of them on a second run.
PASS_THROUGH = frozenset({"CheckNumerics", "CheckNumericsV2", "Print", "DebugIdentityV2", "DebugIdentityV3"})

_GROUPS = {
    Kind.NESTED: CALLS | BRANCHES | LOOPS,
    Kind.READ: variables.READS,
    Kind.WRITE: variables.WRITES,
    Kind.DRAW: draws.TWINS,
    # Marked stateful only so that the optimizer leaves them alone.
    Kind.PURE: ("DeepCopy", "DeviceIndex", "Empty", "GuaranteeConst", "StatelessRandomGetAlg"),
    Kind.STORED: (
        *(f"{name}CandidateSampler" for name in _SAMPLERS),
        # A table may change between the two passes, and its handle does not tell whether it can.
        *("LookupTableExportV2", "LookupTableFindV2", "LookupTableSizeV2"),
        # The two pools are random, although the registry calls them stateless.
        *("FractionalAvgPool", "FractionalMaxPool", "NonDeterministicInts", "PyFunc", "Timestamp"),
    ),
    Kind.ONCE: (
        *PASS_THROUGH,
        *(f"Write{name}Summary" for name in _SUMMARIES),
        *("Assert", "PrintV2", "FlushSummaryWriter", "WriteFile"),
        *("LookupTableImportV2", "LookupTableInsertV2", "LookupTableRemoveV2"),
    ),
}
_KINDS = {name: kind for kind, names in _GROUPS.items() for name in names}

_WAYS_OUT = {
    ("EagerPyFunc",): "Use tf.numpy_function, or loopgrad.numpy_op if it needs a gradient.",
    ("Iterator", "Queue", "Dataset", "Reader"): "Read the data before the loop and pass it as `over`.",
    ("Collective", "Nccl"): "Combine the replicas' results after the loop.",
    ("Apply",): "Apply the optimizer after the loop, or write the update with assign and assign_add.",
    ("VarHandleOp", "HashTable"): "Create it before the loop and close over it.",
}


def kind_of(op_type: str, is_stateful: bool) -> Kind:
    return _KINDS.get(op_type, Kind.REFUSED if is_stateful else Kind.PURE)


def classify(op: tf.Operation) -> Kind:
    """The kind of `op`. Raises if it cannot be replayed."""
    if op.type.startswith("CudnnRNN") and op.get_attr("dropout") == 0:
        return Kind.PURE
    kind = kind_of(op.type, op.op_def.is_stateful)
    if kind is Kind.REFUSED:
        ways = (way for words, way in _WAYS_OUT.items() if any(word in op.type for word in words))
        way_out = next(ways, "Run it before or after the loop, and pass its result in.")
        raise refusal(op, f"has an effect that cannot be replayed in the backward pass. {way_out}")
    return kind


def refusal(op: tf.Operation, why: str) -> UnsupportedError:
    return UnsupportedError(f"The {op.type} op at {source_line(op)} {why}")


_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("tensorflow", f"keras{os.sep}src", "tf_keras"))
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_user_file(filename: str) -> bool:
    inside = filename.startswith((_PACKAGE, "<frozen")) or any(name in filename for name in _LIBRARIES)
    return not inside and os.path.basename(filename) not in ("contextlib.py", "functools.py")


def source_line(op: tf.Operation) -> str:
    """The line of the user's code that made `op`."""
    frames = [frame for frame in op.traceback or () if is_user_file(frame.filename)]
    # Generated op wrappers have no file, but then neither has a program given on the command line.
    frames = [frame for frame in frames if frame.filename != "<string>"] or frames
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else f"'{op.name}'"
