"""`python -m dstop`, for where the folder of installed commands is not on the `PATH`."""

import os
import sys

from . import _binary

os.execvp(_binary(), ["dstop", *sys.argv[1:]])
