"""Makes numba's disk cache notice an edit to any kernel.

The cache watches a kernel's own file only, but its key includes the kernel's closure. So kernels
close over this digest, and an edit to what they call recompiles them too.
"""

import hashlib
from pathlib import Path

_HERE = Path(__file__).parent
_SOURCES = [_HERE.parent / "cells.py", *sorted(_HERE.glob("*.py"))]
SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
