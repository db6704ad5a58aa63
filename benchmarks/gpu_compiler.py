"""Compiles a StableHLO file for an H100 with no device, and prints what XLA has made of it, as JSON.

python benchmarks/gpu_compiler.py FILE

It needs JAX's CUDA plugin and ptxas, and no TensorFlow. `make bench-gpu-plan` makes such an environment.
"""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84942979072,
    "memory_bandwidth": 3352320000000,
    "cuda_compute_capability": "{ major: 9 }",
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in _H100.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 10 }"
)
# Autotuning needs a device. Optimizing the machine code takes long, and changes no buffer.
_FLAGS = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = .*? ([a-z-]+)\((.*)$", re.MULTILINE)


def counts(module: str) -> dict[str, Any]:
    """Count the kernel launches of one run, and the loops that have no known count, in an optimized module.

    Such a loop makes the host wait at each step. Its launches count once. A conditional counts as its
    shortest branch, since loopgrad's longer ones are for unusual values.
    """
    computations = {("entry" if entry else name): text for entry, name, text in _COMPUTATION.findall(module)}

    def count(name: str) -> Counter[str]:
        total = Counter[str]()
        for opcode, rest in _INSTRUCTION.findall(computations[name]):
            total["launches"] += opcode in ("fusion", "custom-call", "copy", "sort")
            if opcode in ("while", "call"):
                inner = count(re.findall(r"(?:body|to_apply)=(%[\w.-]+)", rest)[0])
                known = re.findall(r'"known_trip_count":\{"n":"(\d+)', rest) or [1] * (opcode == "call")
                total["launches"] += inner["launches"] * math.prod(map(int, known))
                total["uncounted_loops"] += inner["uncounted_loops"] + (not known)
            elif opcode == "conditional":
                branches = map(count, re.findall(r"%[\w.-]+", rest.partition("_computation")[2]))
                total += min(branches, key=lambda branch: branch["launches"])
        return total

    found = count("entry")
    return {"launches": found["launches"], "uncounted_loops": found["uncounted_loops"]}


def compiled(path: Path) -> dict[str, Any]:
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.experimental import topologies

    devices = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1").devices
    options = compiler.get_compile_options(1, 1, env_options_overrides=_FLAGS)
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(path.read_text())
        executable = devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)
    text = executable.hlo_modules()[0].to_string()
    return {"bytes": executable.get_compiled_memory_stats().temp_size_in_bytes} | counts(text)


if __name__ == "__main__":
    import jax

    jax.config.update("jax_platforms", "cpu")
    print(json.dumps(compiled(Path(sys.argv[1]))))
