"""Counts and times the modules inside `torch.compile`, and leaves its graphs as they are."""
