"""Checks of arguments, reads across ranks and tuples of tensors, which every other folder may use."""
