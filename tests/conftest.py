"""Which tests `make test` leaves to `make test-all`, and the settings that all tests run under."""

import gc

import pytest
import tensorflow as tf


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark as slow each case of a parametrized test that its `quick_cases` mark does not name."""
    unmet = {}
    for item in items:
        if mark := item.get_closest_marker("quick_cases"):
            unmet.setdefault(item.function, set(mark.args)).discard(item.callspec.id)
            if item.callspec.id not in mark.args:
                item.add_marker(pytest.mark.slow)
    # A case that was renamed would otherwise leave `make test` unnoticed. But one case may be asked for.
    if not any("[" in argument for argument in config.args):
        for function, names in unmet.items():
            if names:
                raise pytest.UsageError(f"{function.__name__} has no case named {sorted(names)}.")


@pytest.fixture(autouse=True)
def default_precision():
    """Undo a setting of the whole process, which an example of the manual changes."""
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


def pytest_collection_finish():
    # Tracing sets off many collections, and each would look at all of TensorFlow's objects again.
    gc.freeze()
    gc.set_threshold(50_000)
