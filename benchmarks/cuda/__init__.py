"""Checks and benchmarks for a GPU. `build` needs the compiler and no GPU; `run` needs a GPU and no compiler."""
