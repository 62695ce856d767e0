"""Text from outside, which may not be UTF-8."""


def readable(text: str | bytes) -> str:
    """Text that can be printed and encoded, with whatever is not UTF-8 spelt as escapes.

    Protobuf gives bytes for such a name, and the operating system gives a path with surrogates.
    """
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return data.decode(errors="backslashreplace")
