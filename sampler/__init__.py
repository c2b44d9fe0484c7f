"""Sampling, grammars and verification."""
