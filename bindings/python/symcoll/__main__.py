"""The `symcoll` command."""

import signal
import sys

from symcoll import _native


def main() -> int:
    # Python's handler would only set a flag, which the native code never looks at.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main([sys.executable, "-P", "-m", "symcoll"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
