"""Indexes that drafts come from: named corpora and the live history."""
