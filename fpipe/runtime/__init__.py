"""Runs a rank's program. It yields its communication as effects, and never calls `torch.distributed`."""
