"""The two ways to add a tensor up over all ranks. All other communication is built on that."""

import importlib.util
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tfpipe.errors import UsageError
from tfpipe.training import rendezvous
from tfpipe.world import World, can_start_mpi

NAMES = ("auto", "horovod", "tensorflow")


@dataclass(frozen=True)
class Backend:
    """`sum(tensor, name, device)` works eagerly and in a graph. All ranks must call it alike."""

    name: str
    sum: Callable[[tf.Tensor, str, str], tf.Tensor]


def start(name: str, world: World) -> Backend:
    if name == "auto" and world.size > 1:
        # Horovod's build links Open MPI, so under another launcher it would start jobs of one.
        usable = world.launcher != "hydra" and can_start_mpi(world)
        name = "horovod" if usable and importlib.util.find_spec("horovod") else "tensorflow"
    if name == "horovod":
        return horovod(world)
    if world.size > 1:
        return tensorflow(world)
    return Backend("none", lambda tensor, name, device: tensor)


def horovod(world: World) -> Backend:
    instead = "or use --backend tensorflow."
    if not can_start_mpi(world):
        raise UsageError(f"Horovod needs MPI, which plain srun lacks. Add --mpi=pmix, {instead}")
    try:
        import horovod.tensorflow as hvd
    except (ImportError, OSError, tf.errors.OpError) as error:
        raise UsageError(
            f"Horovod can't be loaded ({error}). Run `tfpipe install-horovod`, {instead}"
        ) from error
    hvd.init()
    if (hvd.rank(), hvd.size()) != (world.rank, world.size):
        raise UsageError(
            f"The launcher started {world.size} rank(s), but Horovod sees {hvd.size()}: it was "
            f"built for another MPI. Use that MPI's mpirun, run `tfpipe install-horovod`, {instead}"
        )

    def total(tensor: tf.Tensor, name: str, device: str) -> tf.Tensor:
        with tf.device(device):
            return hvd.allreduce(tensor, op=hvd.Sum, name=name)

    return Backend("horovod", total)


def tensorflow(world: World) -> Backend:
    peers = rendezvous.meet(world)
    # gRPC would otherwise send the ranks' traffic to the site's web proxy.
    os.environ["no_grpc_proxy"] = ",".join({peer.split(":")[0] for peer in peers})  # noqa: SIM112
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": peers}),
        task_type="worker",
        task_id=world.rank,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer="grpc",
    )
    try:
        # Made only to start the servers: Keras 3 can't train inside a strategy's scope.
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        raise UsageError("Call tfpipe.init() first, before any other use of TensorFlow.") from error

    def total(tensor: tf.Tensor, name: str, device: str, _: object = strategy) -> tf.Tensor:
        on_gpu = "GPU" in device
        # An instance keeps the shape and type of its first use.
        instance = zlib.crc32(f"{name} {tensor.shape} {tensor.dtype.name}".encode()) >> 1
        with tf.device(device):
            return tf.raw_ops.CollectiveReduceV2(
                input=tensor,
                group_size=world.size,
                group_key=7001 + on_gpu,
                instance_key=instance,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="nccl" if on_gpu else "ring",
            )

    return Backend("tensorflow", total)
