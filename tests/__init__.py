"""A regular package, so that a stray top-level `tests` in site-packages cannot take its place."""
