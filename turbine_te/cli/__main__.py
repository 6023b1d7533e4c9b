import sys

from turbine_te.cli import main

sys.exit(main())
