"""Measure adversarial robustness with generative attacks, on fused kernels."""
