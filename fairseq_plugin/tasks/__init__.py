"""The registered notes_ tasks and their base classes."""
