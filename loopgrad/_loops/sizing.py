import contextlib, dataclasses
from loopgrad._planning import choice
from loopgrad._loops.over import MOST_STEPS
from loopgrad._tracing import costs


def planned_sweep(make, over, chunk_size, options):
    return make(chunk_size)


def planned_recurrence(loop, inputs, checkpoints, xla):
    length = choice.Length(None if loop.length == MOST_STEPS else loop.length, loop.stops)
    cb = sum(map(costs.size, loop.checkpoint_specs().values()))
    p = loop.step.quiet(loop.checkpoint_specs()).program
    import os

    pb = sum(costs.size(n.specs[0]) for n in costs.kept_products(p)) if not os.environ.get("NOP") else 0
    return dataclasses.replace(loop, schedule=choice.schedule_for(checkpoints, length, cb, pb))


@contextlib.contextmanager
def noted(*a):
    yield


enclosing = noted
