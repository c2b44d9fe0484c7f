"""Adapters for engines and servers. Each imports its own dependencies."""
