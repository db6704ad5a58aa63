"""Who competes, on what, and with which options. Imports no framework."""

import importlib
import importlib.util
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.frameworks import Prepared
from benchmarks.workloads import Workload

BASELINE = "while"
DEFAULT, INVERSE = "loopgrad", "loopgrad-inverse"


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    framework: str  # a module of benchmarks.frameworks, less its "in_"
    method: str  # a key of that module's METHODS
    options: dict[str, Any] = field(default_factory=dict)
    only_on: str | None = None  # a workload
    scans_only: bool = False
    no_second_order: str | None = None  # the reason, if it cannot

    @property
    def is_loopgrad(self) -> bool:
        return self.method == "loopgrad"

    def enters(self, workload: Workload) -> bool:
        return (
            (workload.loop == "scan" or not self.scans_only)
            and (self.is_loopgrad or workload.variant_of is None)
            and self.only_on in (None, workload.name)
        )

    def missing_package(self) -> str | None:
        package = "equinox" if self.method == "equinox" else self.framework
        return None if importlib.util.find_spec(package) else package

    def prepare(self, workload: Workload, size: str) -> Prepared:
        module = importlib.import_module(f"benchmarks.frameworks.in_{self.framework}")
        method = module.METHODS[self.method]
        return module.prepare(workload.name, workload.problem(size), method, **self.options)


_while = partial(Contender, framework="tensorflow", method="while")
_recompute = partial(_while, method="recompute", no_second_order="tf.recompute_grad has no second derivative")
_loopgrad = partial(Contender, framework="tensorflow", method="loopgrad")
_jax = partial(Contender, framework="jax", method="scan")
_nested = partial(_jax, method="nested", scans_only=True)
_equinox = partial(_jax, method="equinox", scans_only=True)

_ALL = (
    _while(BASELINE, "tf.while_loop"),
    _while("while-xla", "tf.while_loop, XLA", options={"compile_all": True}),
    _recompute("recompute", "tf.recompute_grad"),
    _recompute("recompute-xla", "tf.recompute_grad, XLA", options={"compile_all": True}),
    _loopgrad(DEFAULT, "loopgrad"),
    _loopgrad("loopgrad-xla", "loopgrad, jit_compile=True", options={"jit_compile": True}),
    _loopgrad("loopgrad-graph", "loopgrad, jit_compile=False", options={"jit_compile": False}),
    _loopgrad("loopgrad-16", "loopgrad, 16 checkpoints", options={"checkpoints": 16}, scans_only=True),
    _loopgrad("loopgrad-64", "loopgrad, 64 checkpoints", options={"checkpoints": 64}, scans_only=True),
    _loopgrad(INVERSE, "loopgrad, with an inverse", options={"is_leapfrog": True}, only_on="wave"),
    _jax("jax", "jax.lax.scan"),
    _jax("jax-checkpoint", "jax.checkpoint", options={"checkpoint": True}),
    _nested("jax-nested", "JAX nested scans", options={"checkpoint": True}),
    _nested("jax-nested-kept", "JAX nested, segment kept"),
    _equinox("equinox-16", "Equinox, 16 checkpoints", options={"checkpoints": 16}),
    _equinox("equinox-64", "Equinox, 64 checkpoints", options={"checkpoints": 64}),
    Contender("torch", "torch.utils.checkpoint", framework="torch", method="checkpoint"),
)

CONTENDERS = {contender.name: contender for contender in _ALL}
