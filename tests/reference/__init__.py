"""Slow, plain versions of the fast paths, which the tests hold them to."""
