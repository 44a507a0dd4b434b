import sys

from cute_attn.cli import main

sys.exit(main())
