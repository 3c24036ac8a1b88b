"""Search axes as users type them, and points drawn from them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NewType

if TYPE_CHECKING:
    import numpy as np

AxisText = NewType("AxisText", str)  # a range such as `2..32`, or choices such as `1, 2, 4`

MAX_CHOICES = 32
_NUMBER = r"((?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?)"


@dataclass(frozen=True)
class Axis:
    """Choices, or with `is_range`, the two ends of a range."""

    values: tuple[Any, ...]
    is_range: bool = False

    @classmethod
    def parse(cls, text: str) -> "Axis":
        """Its values are still text."""
        if ends := re.fullmatch(rf"{_NUMBER}\s*(?:\.\.|-|\N{{EN DASH}})\s*{_NUMBER}", text):
            return cls(ends.groups(), True)
        return cls(tuple(re.findall(r"[^\s,;\[\]]+", text)))

    def draw(self, random: "np.random.Generator") -> Any:
        """A range is uniform in the logarithm, unless it starts at 0; it gives three digits."""
        if not self.is_range:
            return self.values[random.integers(len(self.values))]
        low, high = self.values
        value = low * (high / low) ** random.random() if low else high * random.random()
        return round(value) if isinstance(low, int) else min(max(float(f"{value:.3g}"), low), high)


def points(
    axes: Mapping[str, Axis], limit: int, random: "np.random.Generator"
) -> list[dict[str, Any]]:
    """`limit` random points. A grid gives none twice, and gives all if it has no more."""
    if any(axis.is_range for axis in axes.values()):
        return [{key: axis.draw(random) for key, axis in axes.items()} for _ in range(limit)]
    size = math.prod(len(axis.values) for axis in axes.values())
    found = []
    for number in sorted(random.choice(size, min(limit, size), replace=False).tolist()):
        point = {}
        for key, axis in axes.items():
            number, place = divmod(number, len(axis.values))
            point[key] = axis.values[place]
        found.append(point)
    return found
