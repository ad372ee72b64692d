"""Where an algorithm's batches come from."""
