"""JSON Schema to EBNF, with an account of every keyword that is left out.

facts.py reads a schema, shapes.py resolves its logic, and json_rules.py writes the rules.
A grammar may be narrower than its schema. It is wider only where a keyword is reported.
"""
