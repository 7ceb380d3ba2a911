"""Gives each worker of a host its own GPU. TensorFlow would use the first, and reserve nearly all memory of each."""

import sys

import tensorflow as tf


def take(local_rank: int, local_size: int) -> None:
    """A choice that the script has made stands."""
    gpus = tf.config.list_physical_devices("GPU") if local_size > 1 else []
    if not gpus or tf.config.get_visible_devices("GPU") != gpus:
        return
    own = gpus[local_rank % len(gpus)]
    try:
        tf.config.set_visible_devices(own, "GPU")
        if local_size > len(gpus) and not tf.config.get_logical_device_configuration(own):
            tf.config.experimental.set_memory_growth(own, True)
    except RuntimeError:
        if local_rank == 1:
            text = "TensorFlow has started, so a host's workers share GPU 0. Import poseidon.tensorflow before that"
            print(f"poseidon: warning: {text}", file=sys.stderr, flush=True)
