"""One loop for every schedule. It yields its communication as effects, and never calls `torch.distributed`."""
