import sys

from tianshou_ext.cli import main

sys.exit(main())
