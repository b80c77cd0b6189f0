"""Reaching Ray, and dividing its cores and GPUs among the replicas."""

import logging
import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

from foredraft.core.config import DRAFTER_KEYWORDS, EngineConfig, lasting
from foredraft.core.cores import usable_cores
from foredraft.core.errors import OptionError
from foredraft.server.settings import ServerConfig


def connected_ray(address: str | None) -> Any:
    """The module, connected to the cluster at the address, or to a new Ray that ends with this process."""
    if address is None:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too, it keeps Ray on loopback
    reports = os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0") == "1"
    try:
        import ray
        import ray.serve
        from ray._private.node import Node
    except ImportError as error:
        raise OptionError(f"replicas need Ray Serve ({error}); install Foredraft's extra `ray`") from error

    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:  # replicas on CPUs divide the cores by their threads, so Ray need not count them
        options |= {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 256 << 20}
    try:
        # With no dashboard, that process only gathers usage statistics. Even when they are off it asks the clouds'
        # metadata addresses where it runs, and Ray has no option to leave it out.
        with nullcontext() if reports else mock.patch.object(Node, "start_api_server"):
            ray.init(address or "local", **options)
    except (OSError, RuntimeError, ValueError) as error:
        where = f"at {address}" if address else "on this machine"
        raise OptionError(f"Ray cannot be reached {where} ({error}); check --ray-address") from error
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    return ray


def placement(
    ray: Any, engine: EngineConfig, config: ServerConfig
) -> tuple[dict[str, int], tuple[EngineConfig, float, bool]]:
    """What each replica asks of Ray, and its arguments. Ray shows a replica only its own GPUs."""
    nodes, count = [node["Resources"] for node in ray.nodes() if node["Alive"]], config.replicas
    on_cpus = engine.backend == "cpu" or os.environ.get("FOREDRAFT_DEVICE") == "cpu"
    gpus = engine.tensor_parallel_size if not on_cpus and any(node.get("GPU") for node in nodes) else 0
    local = config.ray_address is None
    cores = [usable_cores()] if local else [int(node.get("CPU", 0)) for node in nodes]
    fitting = (each for each in range(max(cores), 0, -1) if sum(node // each for node in cores) >= count)
    threads = engine.threads or max(engine.tensor_parallel_size, 1 if gpus and not local else next(fitting, 1))
    resources = {"num_cpus": 0 if local else threads, "num_gpus": gpus}
    needs = [(kind, need) for kind, need in (("CPU", resources["num_cpus"]), ("GPU", gpus)) if need]
    if needs and (room := sum(min(int(node.get(kind, 0)) // need for kind, need in needs) for node in nodes)) < count:
        raise OptionError(
            f"Ray has room for {room} replicas with {' and '.join(f'{need} {kind}s' for kind, need in needs)} each, "
            f"not for {count}; lower --replicas, --tensor-parallel-size or --threads, or use --backend cpu"
        )
    neighbours = (
        1 if gpus or engine.kv_cache_memory_bytes else min(count, max(cores) // threads if not local else count)
    )
    names = [lasting(name, DRAFTER_KEYWORDS) for name in engine.drafter_names]  # a replica has another working folder
    return resources, (
        replace(engine, model=lasting(engine.model), drafter=names, threads=threads),
        1 / neighbours,
        not gpus,
    )
