"""JSON Schema to EBNF, with an account of every keyword that is left out.

reader.py reads a schema as facts, shapes.py resolves its logic, and value_rules.py writes the
rules, in the notation of json_rules.py, markup_rules.py or gemma_rules.py.
A grammar may be narrower than its schema. It is wider only where a keyword is reported.
"""
