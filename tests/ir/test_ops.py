"""The table of ops agrees with TensorFlow's registry, and with the rules that rest on it."""

import re

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from loopgrad._emitting import draws, variables
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind


def test_the_registry_of_stateful_ops():
    definitions = {name: op_def_registry.get(name) for name in dir(tf.raw_ops)}
    kinds = {name: ops.kind_of(name, True) for name, op in definitions.items() if op and op.is_stateful}
    assert len(kinds) > 400

    def having(*wanted):
        return {name for name, kind in kinds.items() if kind in wanted}

    def matching(pattern):
        return {name for name in kinds if re.search(pattern, name)}

    assert having(Kind.PURE) <= {
        "DeepCopy",
        "DeviceIndex",
        "Empty",
        "GuaranteeConst",
        "StatelessRandomGetAlg",
    }
    assert matching("CandidateSampler$") <= having(Kind.STORED)
    assert matching("^(Resource(Scatter|Gather)|Assign.*VariableOp|Rng)") <= having(Kind.READ, Kind.WRITE)
    assert matching("Iterator|Queue|Reader|Stage|Collective|^Resource.*Apply") <= having(Kind.REFUSED)
    twinned = {name for name in kinds if f"Stateless{name}" in definitions}
    assert twinned <= having(Kind.DRAW, Kind.NESTED)
    for name in having(Kind.READ, Kind.WRITE):
        assert definitions[name].input_arg[0].type == tf.resource.as_datatype_enum, name
    for name in having(Kind.DRAW):
        assert {"seed", "seed2"} <= {attr.name for attr in definitions[name].attr}, name
    # What runs once must leave no result that the backward pass would need.
    passing = {name for name, facts in ops.FACTS.items() if facts.traits & ops.PASSES_THROUGH}
    assert {name for name in having(Kind.ONCE) if definitions[name].output_arg} <= passing


def test_each_op_stands_once_and_exists():
    names = [name for group in ops._TABLE for name in group.split()]
    assert len(names) == len(set(names))
    assert [name for name in ops.FACTS if op_def_registry.get(name) is None] == [
        ops.KEEP,
        ops.KEPT,
        ops.BARRIER,
        ops.FENCE,
    ]


def test_each_draw_and_use_of_a_variable_can_be_emitted():
    for kind, rules in {
        Kind.DRAW: draws.TWINS,
        Kind.READ: variables.READS,
        Kind.WRITE: variables.WRITES,
    }.items():
        assert {name for name, facts in ops.FACTS.items() if facts.kind is kind} == set(rules)
