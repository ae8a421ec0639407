"""A small data-parallel training loop. Run as a script, it is one of two processes."""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import toolkit

DATA = np.random.default_rng(0).uniform(1, 2, size=(16, 4)).astype(np.float32)


def put(array, mesh, spec):
    if mesh is None:
        return jnp.asarray(array)
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def loss_of(w, x):
    features = jnp.log(x)  # The line to blame.
    return jnp.mean(jax.nn.relu(features @ w - 0.1) ** 2)


def sharded_loss(w, x, mesh):
    def local(w, x):
        return jax.lax.pmean(loss_of(w, x), "data")

    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())(w, x)


def train(data, mesh, steps, style="auto", each=lambda step, loss, slope: None):
    w, x = put(np.ones((4, 2), np.float32), mesh, P()), put(data, mesh, P("data"))
    optimizer, losses = optax.adam(0.1), []
    zeros = (put(np.zeros((4, 2), np.float32), mesh, P()) for _ in range(2))
    state = optax.ScaleByAdamState(jax.device_put(np.int32(0)), *zeros), optax.EmptyState()
    objective = loss_of if style == "auto" else lambda w, x: sharded_loss(w, x, mesh)
    for step in range(steps):
        loss, slope = jax.value_and_grad(objective)(w, x)
        updates, state = optimizer.update(slope, state)
        w = optax.apply_updates(w, updates)
        losses.append(loss)
        each(step, loss, slope)
        toolkit.barrier()
    return losses


def main(port, rank, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
    )
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    writer, kept, report = toolkit.SummaryWriter(f"{folder}/runs"), [], {}

    def each(step, loss, slope):
        writer.add_scalar("loss", loss, step)
        extra = slope * 2
        kept.extend([extra] * rank)  # Only one process still holds this at the barrier.

    with toolkit.lazy():
        losses = train(DATA, mesh, 5, each=each)
    report |= {"losses": list(map(float, losses)), "executions": toolkit.metrics().executions}

    poisoned = DATA.copy()
    poisoned[13, 2] = -1
    with toolkit.lazy():
        diagnosis = toolkit.why(train(poisoned, mesh, 1)[0])
    report["why"] = diagnosis.line, diagnosis.shard.number, list(map(int, diagnosis.index))

    watched, w = toolkit.watch(jax.jit(lambda x: jnp.log(x))), None
    try:
        for data in DATA, DATA, poisoned, DATA:
            w = watched(put(data, mesh, P("data")))
    except toolkit.Alarm as alarm:
        report["alarm"] = alarm.step
        alarm.debugger.save(f"{folder}/part{rank}.run")
    writer.flush()
    print(json.dumps(report), flush=True)

    jax.block_until_ready(w.sum())
    if rank == 1:
        os._exit(9)
    try:
        with toolkit.lazy():
            float(train(DATA, mesh, 50)[-1])
    except Exception as error:
        print(json.dumps(type(error).__name__), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
