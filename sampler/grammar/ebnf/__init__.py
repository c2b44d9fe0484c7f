"""EBNF that users wrote.

gbnf.py respells llama.cpp's dialect. flat_rules.py reads the rules, expressions.py finds the
regular ones, and automata.py replaces those.
"""
