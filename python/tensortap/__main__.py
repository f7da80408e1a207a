import sys

from tensortap._cli import main

sys.exit(main())
