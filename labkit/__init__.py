"""A research workbook on where a transformer's time goes on real hardware."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .study.race import race

__version__ = "0.1.0"
__all__ = ["__version__", "race"]


def __getattr__(name: str) -> Any:
    if name == "race":  # on demand, so that `import labkit` is instant
        from .study.race import race

        return race
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
