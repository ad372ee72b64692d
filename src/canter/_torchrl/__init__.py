"""What lets a TorchRL script run as it is written: its module paths, and its tuning keywords."""
