"""How deep a parsed JSON value goes, and how much it holds."""


def depth_of(value) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def items_in(value) -> int:
    if not isinstance(value, list | dict):
        return 0
    return max(1, len(value)) + sum(map(items_in, value.values() if isinstance(value, dict) else value))
