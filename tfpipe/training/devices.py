"""Gives a rank its GPU and its share of the cores."""

import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.training import hardware
from tfpipe.world import World, own_cores


def choose_gpu(world: World, visible: int) -> int | None:
    """Which of the `visible` GPUs this rank takes."""
    if visible <= 1:  # the launcher may have given each rank its own; `check_gpus` will tell
        return 0 if visible else None
    if world.local_size > visible:
        raise UsageError(
            f"There are {world.local_size} ranks on a host with {visible} GPUs. Start one rank "
            f"per GPU: --map-by ppr:{visible}:node, or --ntasks-per-node={visible}."
        )
    return world.local_rank


def check_gpus(places: list[tuple[str, str | None]]) -> None:
    """Refuses a job in which two ranks name the same (host, GPU)."""
    for rank, (host, gpu) in enumerate(places):
        if gpu and (first := places.index((host, gpu))) != rank:
            raise UsageError(
                f"Ranks {first} and {rank} are both on GPU {gpu} of {host}. Start no more ranks "
                "on a host than it has GPUs, and check CUDA_VISIBLE_DEVICES."
            )


def claim(world: World) -> str | None:
    """Configures TensorFlow for this rank, and returns its GPU's PCI address."""
    gpus = tf.config.list_physical_devices("GPU")
    chosen = choose_gpu(world, len(gpus))
    try:
        if chosen is not None:
            tf.config.set_visible_devices(gpus[chosen], "GPU")
            tf.config.experimental.set_memory_growth(gpus[chosen], True)
        if not tf.config.threading.get_intra_op_parallelism_threads():
            cores = own_cores(world)
            tf.config.threading.set_intra_op_parallelism_threads(cores)
            tf.config.threading.set_inter_op_parallelism_threads(2)
    except RuntimeError as error:
        if world.size > 1 and gpus:  # elsewhere TensorFlow's own choices are merely slower
            raise UsageError(
                "Call tfpipe.init() first, before any other use of TensorFlow."
            ) from error
    addresses = hardware.gpus() if gpus else []
    return addresses[chosen] if chosen is not None and len(addresses) == len(gpus) else None
