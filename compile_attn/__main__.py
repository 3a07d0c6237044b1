"""`python -m compile_attn`, which is the command `compile-attn`."""

import sys

from compile_attn._cli import main

sys.exit(main())
