"""The check: run a rewrite beside the float model, and mend it or widen it before it is saved."""


class Unchecked(Exception):
    """The check cannot judge this model. The message says why."""
