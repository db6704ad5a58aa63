"""A machine on which XLA cannot compile, and the length of errors that come from a graph."""

import pytest
import tensorflow as tf
from forcing import forced
from harness import agrees, normal, taped
from programs import ARGUMENTS, PROGRAMS

import loopgrad
from loopgrad._xla import back_end


@pytest.fixture
def no_libdevice(monkeypatch):
    def fail():
        raise tf.errors.InternalError(None, None, "Graph execution error:\n\nlibdevice not found\n\t[[x]]")

    monkeypatch.setattr(back_end, "_run_sample", fail)
    back_end._tried.cache_clear()
    yield
    back_end._tried.cache_clear()


@pytest.mark.quick_cases("scan")
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.filterwarnings("ignore::loopgrad.LoopgradWarning")
def test_auto_compiles_nothing_where_xla_cannot(program, no_libdevice):
    with forced("compiling", "converting", "splitting"):
        function = tf.function(taped(lambda *args: program(loopgrad, *args)))
        functions = function.get_concrete_function(*ARGUMENTS).graph.as_graph_def().library.function
        agrees(program, *ARGUMENTS, mode="function", tolerance=1e-4)
    assert not any(each.attr["_XlaMustCompile"].b for each in functions)


def test_the_warning_names_the_cause_once(no_libdevice):
    def report(body):
        return loopgrad.explain(lambda x: loopgrad.map_loop(body, x), normal(9))

    with tf.Graph().as_default():
        assert back_end.failure("CPU") is None
    with pytest.warns(loopgrad.LoopgradWarning, match="It says: libdevice not found$") as caught:
        loops = [report(body).loops[0] for body in (tf.sin, tf.exp)]
    assert len(caught) == 1 and not any(loop.compiled for loop in loops)
    assert "cannot compile for the CPU" in str(loops[0].notes)


FAILING = {
    "not converged": lambda x: loopgrad.fixed_point(lambda z: 2 * z + x, x, maximum_iterations=5),
    "out of range": lambda x: loopgrad.map_loop(lambda i: tf.gather(x, i + 5), 3),
    "is not in": lambda x: loopgrad.map_loop(lambda i: tf.gather(x, i + 5), 3, jit_compile=False),
}


@pytest.mark.parametrize("cause", FAILING)
def test_an_error_from_a_graph_shows_only_the_users_lines(cause):
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause) as raised:
        tf.function(FAILING[cause], autograph=False)(tf.ones([3]))
    files = {line.split('"')[1] for line in raised.value.message.splitlines() if 'File "' in line}
    assert not any("site-packages" in name or name.startswith(loopgrad.__path__[0]) for name in files)
    assert len(raised.value.message) < 1200
