"""What a ConfigMap should say. This needs no host, so plain unit tests can call it."""


def greeting_for(data: dict[str, str]) -> str:
    """The greeting for a ConfigMap's data."""
    name = data.get("name", "stranger")
    return f"Hello, {name}!"
