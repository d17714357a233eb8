"""Fused ops with gradients, for CPU and CUDA tensors."""
