"""A torch optimizer that does not import torch's compiler."""

import inspect

import torch


class EagerOptimizer(torch.optim.Optimizer):
    """Unwraps the methods that torch hides from its compiler: the wrappers spend a second importing torch._dynamo."""

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)
