"""The built-in engine: transformers behind a gRPC servicer, run as `python -m smg.local`.

The gateway imports `launch` from here and nothing else, so this file stays free of imports.
"""
