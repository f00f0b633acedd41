"""`python -m stridewise.cli`, for where the `stridewise` script is not on the path."""

import sys

from stridewise.cli import main

sys.exit(main())
