"""Runs seeds in short-lived processes, so that memory stays bounded and a crash costs one seed."""

import collections
import dataclasses
import gc
import math
import multiprocessing
import multiprocessing.connection
import time
import traceback

import tensorflow as tf

from fuzz import runner

# Starting a process costs as much as about five programs.
SEEDS_PER_PROCESS = 100


@dataclasses.dataclass(frozen=True)
class Result:
    seed: int
    outcome: runner.Outcome
    cpu_seconds: float
    # The first seed of its process. Caches outlive a program, so a failure may need those before it.
    first_seed: int


def _work(run, seeds, connection):
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.get_logger().setLevel("ERROR")
    # Tracing sets off many collections, and each would look at all of TensorFlow's objects again.
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds:
        start = time.process_time()
        try:
            outcome = run(seed)
        except Exception:
            outcome = runner.Outcome("failed", f"the test itself raised\n{traceback.format_exc()}")
        connection.send((outcome, time.process_time() - start))


class _Worker:
    def __init__(self, run, seeds):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(run, seeds, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.seeds, self._first, self._heard = seeds, seeds[0], time.monotonic()
        self.is_running = True

    def poll(self, timeout):
        """The next seed's result, or None while that is running."""
        if self.connection.poll():
            try:
                outcome, seconds = self.connection.recv()
            except EOFError:
                self._process.join(10)
                outcome, seconds = self._lost(f"its process died, with exit code {self._process.exitcode}")
        elif time.monotonic() - self._heard > timeout:
            outcome, seconds = self._lost(f"no result after {timeout} s")
        else:
            return None
        result = Result(self.seeds[0], outcome, seconds, self._first)
        self.seeds, self._heard = self.seeds[1:], time.monotonic()
        if not self.seeds:
            self.stop()
        return result

    def _lost(self, why):
        self.stop()
        return runner.Outcome("failed", why), 0.0

    def stop(self):
        self.is_running = False
        self._process.kill()
        self._process.join()
        self.connection.close()


def results(seeds, processes, timeout, run=runner.run):
    """Yields a `Result` for each of `seeds`, as soon as it is known."""
    size = min(SEEDS_PER_PROCESS, math.ceil(len(seeds) / processes))
    waiting = collections.deque(seeds[start : start + size] for start in range(0, len(seeds), size))
    workers = []
    try:
        while waiting or workers:
            while waiting and len(workers) < processes:
                workers.append(_Worker(run, waiting.popleft()))
            multiprocessing.connection.wait([worker.connection for worker in workers], 1)
            for worker in workers:
                if (result := worker.poll(timeout)) is not None:
                    yield result
            waiting.extendleft(worker.seeds for worker in workers if worker.seeds and not worker.is_running)
            workers = [worker for worker in workers if worker.is_running]
    finally:
        for worker in workers:
            worker.stop()
