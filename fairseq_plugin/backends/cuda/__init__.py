"""The CUDA graph backend: decoding and training with static shapes, so that each step is captured once and replayed."""
