"""Opt-in: `make test-engines`."""

import os

collect_ignore_glob = [] if "SMG_TEST_ENGINES" in os.environ else ["*"]
