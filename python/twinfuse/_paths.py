"""Module paths, such as layer2.0.conv1. The model's own is empty."""


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def at_or_below(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")
