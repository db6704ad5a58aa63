"""Settings that make the suite quicker. Nearly all its time goes into tracing and compiling."""

import gc
import os

# The tests' tensors are tiny, so optimizing machine code gains nothing. XLA's own passes still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_collection_finish():
    # Tracing sets off many collections, and each would look at all of TensorFlow's objects again.
    gc.freeze()
    gc.set_threshold(50_000)
