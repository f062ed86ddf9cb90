"""The two libraries through which ranks exchange tensors: Horovod's, and TensorFlow's own."""

import importlib.util
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfpipe.distributed import horovod_build, rendezvous, watchdog
from tfpipe.distributed.world import World, can_start_mpi
from tfpipe.errors import Error, UsageError
from tfpipe.feed import tf_private

NAMES = ("auto", "horovod", "tensorflow")
Collective = Callable[[tf.Tensor, str, str], tf.Tensor]

_INSTEAD = "or use --backend tensorflow."


@dataclass(frozen=True)
class Backend:
    """A library's collectives. Each takes `(tensor, name, device)`, eagerly or in a graph.

    All ranks must call it with the same name, shape and type. `gather` joins the ranks' tensors
    along their first axis, and `broadcast` gives rank 0's tensor. `nccl` says that tensors on a GPU
    travel through NCCL, and not through host memory.
    """

    name: str
    sum: Collective
    gather: Collective
    broadcast: Collective
    nccl: bool = False


def choose(name: str, world: World, on_gpus: bool) -> str:
    """The back end that `name` means for this job. It resolves "auto"."""
    if name != "auto" or world.size == 1:
        return name
    # Horovod's build links Open MPI, so under another launcher each rank would run alone.
    usable = world.launcher not in ("hydra", "torchrun") and can_start_mpi(world)
    if usable and world.launcher == "srun" and "PMIX_RANK" not in os.environ:
        usable = horovod_build.mpi_speaks_pmi2()
    if not (usable and importlib.util.find_spec("horovod")):
        return "tensorflow"
    if on_gpus and not _import_horovod().nccl_built():
        return "tensorflow"
    return "horovod"


def start(name: str, world: World) -> Backend:
    if name == "horovod":
        return horovod(world)
    if world.size > 1:
        return tensorflow(world)

    def same(tensor: tf.Tensor, name: str, device: str) -> tf.Tensor:
        return tensor

    return Backend("none", same, same, same)


def _import_horovod() -> Any:
    try:
        import horovod.tensorflow as hvd
    except (ImportError, OSError, tf.errors.OpError) as error:
        raise UsageError(
            f"Horovod can't be loaded ({error}). Run `tfpipe install-horovod`, {_INSTEAD}"
        ) from error
    return hvd


def horovod(world: World) -> Backend:
    if not can_start_mpi(world):
        raise UsageError(f"Horovod needs MPI, which plain srun lacks. Add --mpi=pmix, {_INSTEAD}")
    hvd = _import_horovod()
    hvd.init()
    if (hvd.rank(), hvd.size()) != (world.rank, world.size):
        raise UsageError(
            f"The launcher started {world.size} rank(s), but Horovod sees {hvd.size()}: it was "
            f"built for another MPI. Use its mpirun, run `tfpipe install-horovod`, {_INSTEAD}"
        )

    def collective(operation: Callable[..., tf.Tensor], **options: Any) -> Collective:
        def call(tensor: tf.Tensor, name: str, device: str) -> tf.Tensor:
            # Horovod pairs tensors by name, and a rank with a short batch runs another trace.
            with tf.device(device):
                return operation(tensor, name=name, ignore_name_scope=True, **options)

        return call

    return Backend(
        "horovod",
        collective(hvd.allreduce, op=hvd.Sum),
        collective(hvd.allgather),
        collective(hvd.broadcast, root_rank=0),
        bool(hvd.nccl_built()),
    )


def tensorflow(world: World, patience: float = rendezvous.PATIENCE) -> Backend:
    peers, connections = rendezvous.meet(world, patience)
    watchdog.start(world, connections)
    if not peers:
        raise Error("No network joins all hosts. Name one in TFPIPE_INTERFACE, such as ib0.")
    strategy = _start_servers(world, peers)

    # The unused default argument keeps the strategy, and with it the servers, alive.
    def options(kind: str, tensor: tf.Tensor, name: str, device: str, _: object = strategy) -> Any:
        on_gpu = "GPU" in device
        # TensorFlow ties an instance key to the kind, shape and type of its first use.
        about = f"{kind} {name} {device} {tensor.shape} {tensor.dtype.name}"
        return {
            "group_size": world.size,
            "group_key": 7001 + on_gpu,
            "instance_key": zlib.crc32(about.encode()) >> 1,
            "communication_hint": "nccl" if on_gpu else "ring",
        }

    def total(tensor: tf.Tensor, name: str, device: str) -> tf.Tensor:
        keys = options("sum", tensor, name, device)
        with tf.device(device):
            return tf.raw_ops.CollectiveReduceV2(
                input=tensor, ordering_token=[], merge_op="Add", final_op="Id", **keys
            )

    def gather(tensor: tf.Tensor, name: str, device: str) -> tf.Tensor:
        keys = options("gather", tensor, name, device)
        with tf.device(device):
            return tf.raw_ops.CollectiveGatherV2(input=tensor, ordering_token=[], **keys)

    def broadcast(tensor: tf.Tensor, name: str, device: str) -> tf.Tensor:
        keys = options("broadcast", tensor, name, device) | {"communication_hint": "auto"}
        with tf.device(device):
            if world.rank == 0:
                return tf.raw_ops.CollectiveBcastSendV2(input=tensor, **keys)
            return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(tensor), T=tensor.dtype, **keys)

    return Backend("tensorflow", total, gather, broadcast, nccl=True)


def _start_servers(world: World, peers: list[str]) -> object:
    # gRPC would otherwise send the ranks' traffic to the site's web proxy.
    os.environ["no_grpc_proxy"] = ",".join({peer.split(":")[0] for peer in peers})  # noqa: SIM112
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": peers}),
        task_type="worker",
        task_id=world.rank,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer="grpc",
    )
    # TensorFlow would end the job when a rank pauses for 10 s. The watchdog decides that.
    tf_private.set_heartbeat_timeout(365 * 24 * 3600)
    try:
        # Made only to start the servers: Keras 3 can't train inside a strategy's scope.
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        raise UsageError("Call tfpipe.init() first, before any other use of TensorFlow.") from error
