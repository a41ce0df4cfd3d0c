"""Why a model cannot run on transformers' code."""

from engine.plugin import EngineError


class RefusalError(EngineError):
    def __init__(self, name: str, why: str) -> None:
        super().__init__(name, why)
        self.name = name
        self.why = why

    def __str__(self) -> str:
        return (
            f"This {self.name} cannot be served: {self.why}. Check its config.json, or use a model "
            "that docs/models.md lists."
        )


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
