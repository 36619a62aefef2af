"""Adapters for other frameworks. They use only the public API, `fused_head.hooks` and `fused_head.utils`."""
