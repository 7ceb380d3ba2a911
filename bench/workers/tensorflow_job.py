"""`python tensorflow_job.py ENGINE STEPS WIDTH HOSTS`: one worker of a job. It prints its figures as JSON."""

import json
import os
import statistics
import sys
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

WARMUP_STEPS = 3
BATCH = 64
PORT = 2222


def strategy_for(engine: str, hosts: list[str], rank: int) -> Any:
    if not engine.startswith("mirrored"):
        return tf.distribute.get_strategy()
    cluster = {"cluster": {"worker": [f"{host}:{PORT}" for host in hosts]}, "task": {"type": "worker", "index": rank}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    pack_bytes = {"mirrored": 0, "mirrored-1mb": 1 << 20}[engine]
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=pack_bytes)
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def main(engine: str, steps: str, width: str, hosts: str) -> None:
    rank = int(os.environ["RANK"])
    tf.config.threading.set_intra_op_parallelism_threads(1)
    strategy = strategy_for(engine, hosts.split(","), rank)
    with strategy.scope():
        hidden = [
            keras.layers.Dense(int(width), "relu", kernel_initializer=keras.initializers.HeUniform(k)) for k in (1, 2)
        ]
        last = keras.layers.Dense(10, kernel_initializer=keras.initializers.HeUniform(3))
        model = keras.Sequential([keras.Input((784,)), *hidden, last])
        optimizer = keras.optimizers.SGD(0.001, momentum=0.9)
        optimizer.build(model.trainable_weights)
    if engine == "poseidon":
        from poseidon.tensorflow import DistributedOptimizer

        optimizer = DistributedOptimizer(optimizer)

    def step(x: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x)))
            share = loss / strategy.num_replicas_in_sync  # The strategy sums the gradients.
        optimizer.apply(tape.gradient(share, model.trainable_weights), model.trainable_weights)
        return loss

    run = tf.function(lambda *batch: strategy.experimental_local_results(strategy.run(step, batch))[0])
    generator = np.random.default_rng(rank)
    batch = (
        tf.constant(generator.normal(size=(BATCH, 784)), tf.float32),
        tf.constant(generator.integers(10, size=BATCH)),
    )
    seconds = []
    for _ in range(WARMUP_STEPS + int(steps)):
        start = time.perf_counter()
        loss = float(run(*batch))
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"ms": 1e3 * statistics.median(seconds[WARMUP_STEPS:]), "loss": loss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
