"""Which of a distributed job's processes this is, from the environment that its launcher set."""

import os
from typing import NamedTuple

from avsal_torch.errors import InputError


class Shard(NamedTuple):
    """This process's part of a job: every `shard_count`-th input from `shard_index`, on `device_count` devices."""

    shard_index: int
    shard_count: int
    device_count: int


def count_slurm_tasks(devices: int, nodes: int) -> int:
    """Return how many processes SLURM has started for this command: 1, or one per device.

    Raises:
        InputError: It has started any other number.
    """
    # A batch script is one process, whatever the job has requested. Only srun starts the tasks, as a step.
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    if task_count != devices * nodes and (task_count, nodes) != (1, 1):
        raise InputError(
            f"SLURM started {task_count} task(s), but {devices} device(s) on {nodes} node(s) need {devices * nodes}; "
            f"use srun with --nodes={nodes} --ntasks-per-node={devices}"
        )
    return task_count


def get_shard(devices: int = 1, nodes: int = 1) -> Shard:
    """Return this process's part of a job that uses `devices` devices on each of `nodes` machines.

    srun and torchrun start one process per device. Otherwise each machine runs one, with its index in NODE_RANK.
    """
    process_count, environment = devices * nodes, os.environ
    if process_count == 1:
        return Shard(0, 1, 1)
    if "TORCHELASTIC_RUN_ID" in environment:
        if int(environment["WORLD_SIZE"]) != process_count:
            raise InputError(
                f"torchrun started {environment['WORLD_SIZE']} process(es), but devices * nodes is {process_count}"
            )
        return Shard(int(environment["RANK"]), process_count, 1)
    if "SLURM_NTASKS" in environment and count_slurm_tasks(devices, nodes) > 1:
        return Shard(int(environment["SLURM_PROCID"]), process_count, 1)
    node_rank = environment.get("NODE_RANK", "") if nodes > 1 else "0"
    if not node_rank.isdecimal() or int(node_rank) >= nodes:
        raise InputError(f"--nodes {nodes} needs srun, torchrun, or NODE_RANK from 0 to {nodes - 1}, got '{node_rank}'")
    return Shard(int(node_rank), nodes, devices)
