import sys

from fedloom_cli.main import main

sys.exit(main())
