"""Optimized tensor operations. The tests compare each one with its plain formula."""

from typing import Any

# The `ctx` of a torch.autograd.Function. It takes arbitrary attributes, so torch also types it as Any.
type AutogradContext = Any
