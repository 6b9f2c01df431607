"""Which classes a saved model may hold, and what each of them stores."""

from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

# These names, and the fields that each class lists, are the storage format.
STORED_CLASSES: dict[str, Any] = {}


def stored(*fields: str) -> Callable[[Class], Class]:
    """Let a class be saved as these constructor arguments.

    A class that defines ``to_state`` and ``from_state`` itself lists none.
    """

    def register(kind: Any) -> Any:
        if fields or not hasattr(kind, "to_state"):
            kind.to_state = lambda self: {name: getattr(self, name) for name in fields}
            kind.from_state = classmethod(lambda cls, state: cls(**state))
        STORED_CLASSES[kind.__name__] = kind
        return kind

    return register


def is_stored(value: Any) -> bool:
    """False for a user's subclass, which ``load`` would not know."""
    return STORED_CLASSES.get(type(value).__name__) is type(value)
