"""`python -m pyrometer`"""

from pyrometer.cli import main

raise SystemExit(main())
