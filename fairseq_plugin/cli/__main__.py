"""`python -m fairseq_plugin.cli`, for a checkout that is not installed."""

import sys

from fairseq_plugin.cli import main

sys.exit(main())
