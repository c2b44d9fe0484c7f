"""Measures drafting on recorded traffic, without a model, through the public API alone."""
