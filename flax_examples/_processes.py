"""The flags and the set-up that a program needs to run in several processes."""

import jax
import numpy as np
from absl import app, flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

COORDINATOR = flags.DEFINE_string("coordinator", None, "host:port that process 0 listens on.")
PROCESSES = flags.DEFINE_integer("processes", 1, "Number of processes.", lower_bound=1)
PROCESS_ID = flags.DEFINE_integer("process_id", 0, "This process's number.", lower_bound=0)


def mesh_of_all_devices(batch: int) -> Mesh:
    """Joins the other processes. The mesh's one axis, "batch", must divide `batch`."""
    if PROCESSES.value > 1:
        if COORDINATOR.value is None:
            raise app.UsageError("--processes above 1 needs --coordinator=host:port.")
        jax.distributed.initialize(
            coordinator_address=COORDINATOR.value,
            coordinator_bind_address=COORDINATOR.value,
            num_processes=PROCESSES.value,
            process_id=PROCESS_ID.value,
            cluster_detection_method="deactivate",
        )
    if batch % jax.device_count():
        raise app.UsageError(f"--batch must be a multiple of the {jax.device_count()} devices.")
    print(f"{jax.device_count()} device(s) in {jax.process_count()} process(es)")
    return Mesh(np.array(jax.devices()), ("batch",))


def place(array: np.ndarray, mesh: Mesh, *axes: str) -> jax.Array:
    """Every process holds the same `array`, and hands its own devices their parts."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)
