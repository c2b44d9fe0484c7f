"""Random tools, with arguments that fit them and arguments that nearly do."""

import json

import jsonschema

TEXTS = ["", "a", "ab", "two words", " edge ", "\nedges\n", "two\nlines", 'say "hi"', "it's", "5"]
TEXTS += ["null", "a\\b", "Renée", "日本 😀", "<b>x</b>", "a <", "</param", "</arg_", '<|"', "]<]m"]
TEXTS += ["https://example.org/a?b=<c>", "2024-02-29", "lower-case", "12.5", "x" * 40, "<" * 12]
NUMBERS = [0, 1, -3, 7, 10, 90, 91, 2**63, 2.5, -0.25, 48.8583701, 1e-05]
SCALARS = [*TEXTS, *NUMBERS, True, False, None]
KEYS = ["a", "ab", "count", "counts", "file_path", "Mode", "page-size", "x1", "größe"]
LEAVES = [
    *[{"type": "string"}] * 3,
    {"type": "string", "minLength": 1},
    {"type": "string", "maxLength": 9},
    {"type": "string", "minLength": 2, "maxLength": 7},
    {"type": "string", "pattern": "^https://"},
    {"type": "string", "pattern": r"^(?!\s*$).+"},
    {"type": "string", "pattern": "^[a-z-]{2,10}$"},
    {"type": "string", "format": "date"},
    {"enum": ["a", "two words", "", "\nedges\n", 7, None]},
    {"const": True},
    {"type": "integer"},
    {"type": "integer", "minimum": 1, "maximum": 2**64 - 1},
    {"type": "number", "minimum": -90, "maximum": 90},
    {"type": "boolean"},
    {"type": ["integer", "null"]},
    {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
    {"type": "array"},
    {"type": "array", "items": {"enum": ["a", "ab", 1]}, "uniqueItems": True},
    {"type": "object"},
    {},
]


def is_valid(schema, value):
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    return checker.is_valid(value)


def an_object_schema(rng, depth=2):
    keys = rng.sample(KEYS, rng.choice([0, 1, 2, 3, 4, 7][: 4 + depth]))
    schema = {"type": "object", "properties": {key: a_schema(rng, depth - 1) for key in keys}}
    schema["required"] = rng.sample(keys, rng.randint(0, len(keys)))
    return schema | rng.choice([{}, {}, {"additionalProperties": False}])


def a_schema(rng, depth):
    match rng.randrange(7 if depth > 0 else 5):
        case 5:
            limits = rng.choice([{}, {"minItems": 1}, {"maxItems": 2}])
            return {"type": "array", "items": a_schema(rng, depth - 1), **limits}
        case 6:
            return an_object_schema(rng, depth - 1)
    return rng.choice(LEAVES)


def a_valid_value(rng, schema, extra_keys=True):
    """Keys come in the schema's order, or with the required ones first."""
    if "properties" in schema:
        named, required = schema["properties"], schema["required"]
        keys = [key for key in named if key in required or rng.random() < 0.6]
        keys = rng.choice([keys, list(dict.fromkeys(required + keys))])
        value = {key: a_valid_value(rng, named[key], extra_keys) for key in keys}
        if extra_keys and "additionalProperties" not in schema and rng.random() < 0.2:
            value[rng.choice(["coun", "abc", "other"])] = rng.choice(SCALARS)
        return value
    if "items" in schema and "uniqueItems" not in schema:
        count = rng.randint(schema.get("minItems", 0), 2)
        return [a_valid_value(rng, schema["items"], extra_keys) for _ in range(count)]
    values = [*SCALARS, [], [1, "ab"], [4, [None], {"k": "v"}], {}, {"b": [True], "a": "x\ny"}]
    return rng.choice([value for value in values if is_valid(schema, value)])


def changed(rng, value):
    """The value with one part replaced, added or dropped. It may still be valid."""
    if not isinstance(value, dict | list) or not value:
        return {rng.choice(KEYS): 1} if value == {} else rng.choice([*SCALARS, [1], {"a": 1}])
    value = json.loads(json.dumps(value))
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    match rng.randrange(5):
        case 0:
            del value[place]
        case 1 if isinstance(value, dict):
            value[rng.choice(KEYS)] = rng.choice(SCALARS)
        case 1:
            value.append(value[0])
        case _:
            value[place] = changed(rng, value[place])
    return value


def request(family, schemas, **fields):
    """The tools are called f0, f1 and so on."""
    tools = [
        {"type": "function", "function": {"name": f"f{i}", "description": "", "parameters": schema}}
        for i, schema in enumerate(schemas)
    ]
    return {"type": "tools", "family": family, "tools": tools, **fields}
