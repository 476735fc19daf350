"""Worlds perform effects: `local` in one process, `connect` over `torch.distributed`."""
