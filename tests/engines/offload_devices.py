"""With a second logical CPU standing in for a GPU. Devices can be set only in a new process."""

import functools

import tensorflow as tf
from forcing import AS_IF_LARGE, forced

from loopgrad._runtime.offloading import tokens

if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    from harness import Plain, assert_close, eventually, normal, taped

    import loopgrad

    def run(lib, w):
        return lib.scan(lambda h, _: (tf.sin(h), None), w, 9, offload="host", checkpoints=3)[0]

    with forced(AS_IF_LARGE), tf.device("CPU:1"):
        for call in functools.partial(run, loopgrad), tf.function(functools.partial(run, loopgrad)):
            w = normal(3)
            with tf.GradientTape() as tape:
                tape.watch(w)
                result = call(w)
            held = [tensor for checkpoint in tokens._alive.values() for tensor in checkpoint.content]
            assert held and all(tensor.backing_device.endswith("CPU:0") for tensor in held)
            for tensor in result, tape.gradient(result, w):
                assert tensor.backing_device.endswith("CPU:1"), tensor.backing_device
            assert eventually(lambda: not tokens._alive)
            assert_close(taped(call)(w), taped(functools.partial(run, Plain))(w))
    print("Passed.")
