"""Checks of arguments and reads across ranks, which every other folder may use."""
