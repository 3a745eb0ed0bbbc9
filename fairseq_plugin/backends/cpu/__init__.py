"""The CPU backend: compiles traced Transformer stacks to programs of `runtime`, in fp32 or in int8."""
