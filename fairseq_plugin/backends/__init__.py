"""Backends run a network: eagerly, on the CPU runtime, or as CUDA graphs. `selection.select_backend` chooses one."""
