"""`python -m jvtorch`."""

import sys

from jvtorch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
