import sys

from compile_attn._cli import main

sys.exit(main())
