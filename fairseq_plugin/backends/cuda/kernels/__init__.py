"""Triton kernels that fuse parts of a training update. Hidden states are packed, as [N, D], with no padding."""
