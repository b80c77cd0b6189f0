"""The process of a rank other than 0."""

import logging
import os
import pickle
from multiprocessing.connection import Connection

from foredraft.core.errors import ForedraftError, RankError
from foredraft.core.processes import Parent
from foredraft.core.standard_error import never_wait_for_reader


def main() -> None:
    never_wait_for_reader()  # it may be a server's
    leader = Parent(Connection.recv_bytes)  # unpickling a call receives its tensors, which only this thread may do
    logging.disable(logging.WARNING)  # rank 0 says the same
    rank, (config, threads) = pickle.loads(leader.inbox.get())
    try:
        import torch

        from foredraft.checkpoints.lora.opening import open_target
        from foredraft.ops import create_ops
        from foredraft.ranks.calls import Repeater
        from foredraft.ranks.group import Group
        from foredraft.target.decoder import Target
        from foredraft.target.spec import TargetSpec

        torch.set_num_threads(threads)
        group = Group(rank, config.tensor_parallel_size)
        checkpoint = open_target(config)
        ops = create_ops(config.backend, threads, rank, group.size)
        spec = TargetSpec.read(checkpoint, config.max_model_len)
        target = Target(ops, checkpoint, spec, config.weights, group, kv_cache_dtype=config.kv_cache_dtype)
        leader.send(None)
        group.connect(pickle.loads(leader.inbox.get()), ops.device)
        repeater = Repeater(group, ops.device, target.mirrored)
        while True:
            repeater.repeat(leader.inbox.get())
    except Exception as error:
        failure = RankError(f"rank {rank} failed ({type(error).__name__}: {error}); load the model again")
        leader.send(error if isinstance(error, ForedraftError) else failure)
        os._exit(1)


if __name__ == "__main__":
    main()
