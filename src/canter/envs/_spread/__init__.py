"""Lending slow envs to idle cores, with the data of a `SerialEnv`."""
