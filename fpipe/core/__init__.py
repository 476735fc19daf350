"""What every layer shares: pytrees, stages, batches, reducers and random keys."""
