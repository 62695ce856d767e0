"""`opstage include-dir`"""

from opstage.loader.build.builder import get_include


def command() -> None:
    """Print the folder that holds the op headers.

    \b
    Example:
      g++ -O2 -std=c++17 -shared -fPIC -I"$(opstage include-dir)" scale.cpp -o libscale.so
    """
    print(get_include())
