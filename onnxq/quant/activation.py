"""The settings of activation rounding."""

from dataclasses import dataclass

from onnxq.errors import InputError, check_choice

FLOAT8_MAX = {"e4m3": 448.0, "e5m2": 57344.0}


@dataclass(frozen=True)
class ActivationFormat:
    format: str = "int"
    bits: int = 8
    group: int | str = "token"  # or tensor, or a count
    asymmetric: bool = False
    stochastic: bool = False
    grid: str = "standard"
    seed: int = 0
    static: bool = False  # one scale, fixed by calibration

    def __post_init__(self) -> None:
        if isinstance(self.group, str) and self.group.isdecimal():
            object.__setattr__(self, "group", int(self.group))
        check_choice("the activation format", self.format, ("int", *FLOAT8_MAX))
        check_choice("the activation grid", self.grid, ("standard", "deepspeed"))
        if not 2 <= self.bits <= 16:
            raise InputError(f"activation bits must be from 2 to 16; got {self.bits}")
        is_count = isinstance(self.group, int) and 0 < self.group < 2**31
        if not is_count and self.group not in ("token", "tensor"):
            raise InputError(
                f"the activation group must be token, tensor or a count; got {self.group!r}"
            )
        if not 0 <= self.seed < 2**63:
            raise InputError(f"the seed must be from 0 to 2^63 − 1; got {self.seed}")
        integer_only = {
            f"{self.bits} bits": self.bits != 8,
            "an asymmetric grid": self.asymmetric,
            "stochastic rounding": self.stochastic,
            "the deepspeed grid": self.grid != "standard",
        }
        for feature, wanted in integer_only.items():
            if wanted and self.format != "int":
                raise InputError(f"{self.format} cannot have {feature}: that needs the int format")
        if self.static and self.group != "tensor":
            raise InputError("a static activation scale covers the whole tensor: use group tensor")

    def __str__(self) -> str:
        words = [f"int{self.bits}" if self.format == "int" else self.format]
        words += [name for name in ("asymmetric", "stochastic", "static") if getattr(self, name)]
        words += ["deepspeed"] if self.grid == "deepspeed" else []
        return f"{' '.join(words)}, per {self.group}"
