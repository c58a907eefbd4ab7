"""The `opconform` command, under a name that is the same in a checkout and in the wheel."""

import sys

from conformance.cli import main

if __name__ == "__main__":
    sys.exit(main())
