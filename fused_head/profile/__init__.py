"""`python -m fused_head.profile`: what the head will cost on a user's own case. It has no Python API."""
