"""The names by which a rewritten model's tensors are traced back to the original's."""

_ROUNDING = "/round"


def rounding_scope(name: str) -> str:
    """The prefix of the tensors that round the one of this name."""
    return name + _ROUNDING


def rounded_source(name: str) -> str | None:
    """The tensor that this one helps to round, or None if it is in no rounding's scope."""
    source, marker, _ = name.rpartition(f"{_ROUNDING}/")
    return source if marker else None
