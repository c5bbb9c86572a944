#!/usr/bin/env python3
"""`berth prepare`, from the checkout. It needs only examples/requirements.txt. Try --help."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "python"))

from berth.preparation.command import main
from berth.preparation.tokens import hide_pytorch

if __name__ == "__main__":
    hide_pytorch()
    main()
