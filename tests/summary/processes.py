"""Running a script under `jax.distributed`."""

import socket
import subprocess
import sys

JOIN = """
import sys, jax, jax.numpy as jnp, numpy as np, toolkit
folder, address, index = sys.argv[1:]
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(jax.devices(), ("data",))
split = jax.NamedSharding(mesh, jax.P("data"))
"""


def run_on_two_processes(script, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", JOIN + script, folder, address]
    processes = [subprocess.Popen([*command, index]) for index in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
