"""An image with several labels has the class that is their sorted list in JSON, such as ["green", "red"]."""

import ast
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress


def as_class(labels: Iterable[object]) -> str:
    return json.dumps(sorted(set(map(str, labels))), ensure_ascii=False)


def labels_in(name: str) -> list[str]:
    """Those of a list, as JSON or Python writes it. Any other name is one label."""
    if name.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(name)
            value = value.get("choices") if isinstance(value, dict) else value  # Label Studio's
            if isinstance(value, list) and all(isinstance(each, int | str) for each in value):
                return list(map(str, value))
    return [name]


def has_several(classes: Sequence[str]) -> bool:
    return bool(classes) and all(labels_in(name) != [name] for name in classes)
