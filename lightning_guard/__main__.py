import sys

from lightning_guard.cli import main

sys.exit(main())
