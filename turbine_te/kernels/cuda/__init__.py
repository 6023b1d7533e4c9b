"""Kernels for NVIDIA GPUs, written in Triton and compiled ahead of time. Only `gpu` imports without Triton."""
