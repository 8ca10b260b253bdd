"""What `overlap_linears` returns."""

from dataclasses import dataclass, field


@dataclass
class Report:
    """Each `nn.Linear` of a model is in one of the two, under its name in the model."""

    # How each runs now.
    taken: dict[str, str] = field(default_factory=dict)
    # Why each is left to PyTorch.
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"te-overlap took over {len(self.taken)} linears and left {len(self.left)}"]
        lines += [f"  took {name}: {how}" for name, how in self.taken.items()]
        lines += [f"  left {name}: {why}" for name, why in self.left.items()]
        return "\n".join(lines)
