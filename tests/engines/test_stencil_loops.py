"""Steps in pairs, and segments that grow into the room of their checkpoints."""

import re

import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import Plain, agrees, assert_close, normal, taped

import loopgrad
from loopgrad._planner.recurrences import Planner

SMALL = dict(AS_IF_LARGE, paired_ops=200, blocked_eager_steps=10**6)


@pytest.fixture(autouse=True)
def as_if_large():
    with tf.device("CPU"), forced(SMALL):
        yield


def leapfrog(lib, u, speed, forcing, **options):
    def step(carry, force):
        u, previous = carry
        return (2 * u - previous + speed * tf.sin(tf.roll(u, 1, 0) - u) / 9 + force, u), u[0] * force

    return lib.scan(step, (u, u / 2), forcing, **options)


def mixed(lib, u, speed, forcing):
    """Carries of several sizes and dtypes, and a product that is kept."""

    def step(carry, force):
        u, mean, count, flag, turn = carry
        u = tf.tanh(u @ tf.reshape(tf.tile(speed[0], [3]), [3, 3]) + mean * force) * tf.where(flag, u, u * u)
        turn *= tf.complex(tf.cos(mean), tf.sin(mean))
        return (
            u,
            tf.reduce_mean(u) + tf.cast(count, u.dtype) / 9,
            count + 1,
            tf.logical_not(flag),
            turn,
        ), None

    return lib.scan(step, (u, u[0, 0], tf.constant(0), tf.constant(True), tf.complex(u[0], u[1])), forcing)[0]


def arguments(steps):
    return normal(5, 3), normal(5, 3, seed=1), normal(steps)


def plan(program, *args):
    return loopgrad.explain(taped(lambda *a: program(loopgrad, *a)), *args).loops[0].notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "steps", "mode", "order"),
    [
        (leapfrog, 12, "function", 1),
        (leapfrog, 13, "eager", 1),
        (leapfrog, 5, "xla", 1),
        (leapfrog, 7, "function", 2),
        (leapfrog, 7, "eager persistent", 1),
        (leapfrog, 7, "unknown shapes", 1),
        (mixed, 11, "function", 1),
        (mixed, 8, "eager", 1),
    ],
)
def test_values_and_derivatives(program, steps, mode, order):
    agrees(program, *arguments(steps), mode=mode, order=order)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"checkpoints": 3}, {"checkpoints": "all"}, {"reverse": True}])
def test_pairs_under_other_schedules(options):
    agrees(lambda *args: leapfrog(*args, **options), *arguments(9), mode="function")


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_run_of_one_step_takes_no_pair(steps):
    agrees(leapfrog, *arguments(steps), mode="xla")
    agrees(lambda *args: leapfrog(*args, offload="host", checkpoints=1), *arguments(steps), mode="function")


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 4, 6, 9, 12])
def test_short_segments_take_all_their_pairs(steps):
    with forced(SMALL, tapered_bytes=2**40, sum_run=64):
        agrees(leapfrog, *arguments(steps), mode="function")


@pytest.mark.slow
def test_what_finds_no_room_in_the_pool_gets_a_list_of_its_own(monkeypatch):
    monkeypatch.setattr(Planner, "_only_added", lambda self: frozenset(self.recurrence.carries[:1]))

    def program(lib, u, speed, forcing):
        return lib.scan(lambda c, x: ((tf.sin(c[1] * speed + x), c[0] * c[1]), None), (u, u), forcing)[0]

    assert "down to" in plan(program, *arguments(14))
    for mode in ("eager", "function"):
        agrees(program, *arguments(14), mode=mode)


@pytest.mark.slow
def test_a_jacobian_and_a_second_gradient_find_the_checkpoints_whole():
    def derivatives(lib, u, *rest):
        with tf.GradientTape(persistent=lib is Plain) as tape:
            tape.watch(u)
            y = leapfrog(lib, u, *rest)[1]
        walked = tf.gradients(y, u)[0] if lib is loopgrad else tape.gradient(y, u)
        return walked, tape.jacobian(y, u, experimental_use_pfor=lib is loopgrad)

    assert_close(tf.function(derivatives)(loopgrad, *arguments(6)), derivatives(Plain, *arguments(6)))


@pytest.mark.slow
def test_segments_taper_only_where_the_checkpoints_may_be_overwritten():
    args = arguments(60)
    assert "two levels, 5 segments of 16 down to 8" in plan(leapfrog, *args)
    assert "down to" not in plan(lambda *a: leapfrog(*a, jit_compile=False), *args)
    twice = loopgrad.explain(taped(lambda *a: leapfrog(loopgrad, *a), persistent=True), *args)
    assert "down to" not in twice.loops[0].notes[0]


@pytest.mark.slow
def test_tapered_segments_take_less_memory():
    def needed(**thresholds):
        with forced(SMALL, **thresholds):
            function = taped(lambda *args: leapfrog(loopgrad, *args)[0])
            return (
                loopgrad.explain(function, normal(32, 32), normal(32, 32), normal(2048))
                .loops[0]
                .predicted_bytes
            )

    assert needed() < 0.75 * needed(tapered_bytes=2**40)


@pytest.mark.slow
@pytest.mark.skipif(tf.__version__ < "2.22", reason="Older releases copy in other places.")
def test_xla_copies_no_carry_within_the_steps():
    def copies(**thresholds):
        def program(u, speed):
            step = lambda u, _: (u + speed * tf.sin(tf.roll(u, 1, 0)), None)  # noqa: E731
            return loopgrad.scan(step, u, 64)[0]

        with forced(SMALL, **thresholds):
            function = tf.function(taped(program), jit_compile=True)
            text = function.experimental_get_compiler_ir(normal(16, 16), normal(16, 16))("optimized_hlo")
        innermost = [body for body in text.split("\n\n") if " while(" not in body and "ENTRY" not in body]
        # A pin's loop never takes a step.
        return sum(
            len(re.findall(r"f64\[16,16\]\S* copy\(", body)) for body in innermost if "fusion(" in body
        )

    assert copies() == 0 < copies(paired_ops=0)
