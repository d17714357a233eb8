"""Triton kernels, installed as `advfast.kernels` and imported only for CUDA tensors."""
