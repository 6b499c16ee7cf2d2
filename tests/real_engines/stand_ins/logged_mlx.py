"""The MLX servicer, with a log line for each step, as the other engines have."""

import runpy

from mlx_lm.generate import BatchGenerator


def logged(self, step=BatchGenerator.next):
    print("MLX step", flush=True)
    return step(self)


BatchGenerator.next = logged
runpy.run_module("smg_grpc_servicer.mlx.server", run_name="__main__")
