"""Adapters for other frameworks. They call what users call. `losses.py` has the subclasses that they need."""
