"""Edits code and fills in a JSON schema with a small real model, with and without drafts."""

import argparse
import itertools
import shutil
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftgram as dg
from draftgram.integrations.transformers import Completion, Generator

CODE_EDIT = """\
Rename the class Inventory to Warehouse in this code, and repeat the rest unchanged.

```python
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.items[name] = self.items.get(name, 0) + quantity

    def remove(self, name, quantity):
        if self.items.get(name, 0) < quantity:
            raise ValueError("not enough in stock")
        self.items[name] -= quantity

    def total(self):
        return sum(self.items.values())
```"""

EXTRACTION = """\
Describe this person in JSON: Maria Okafor, 34, is a marine biologist in Lisbon, Portugal. \
Her address is maria.okafor@example.org."""

FIELDS = {
    "full_name": {"type": "string"},
    "age_in_years": {"type": "integer"},
    "occupation": {"type": "string"},
    "home_city": {"type": "string"},
    "email_address": {"type": "string"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-tokens", type=int, default=200)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    with Generator(model, tokenizer, max_batch=1) as generator:
        generator.generate(["Warm up"], dg.SamplingParams(temperature=0, max_tokens=3))
        response_format = {"type": "json_schema", "json_schema": {"name": "one", "schema": SCHEMA}}
        grammar = generator.sampler.grammars.compile(response_format, layout="spaced")
        tasks = [("Code edit", CODE_EDIT, None), ("JSON schema", EXTRACTION, grammar)]
        for title, message, constraint in tasks:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": message}], add_generation_prompt=True
            )["input_ids"]
            params = dg.SamplingParams(
                temperature=0, max_tokens=args.max_tokens, grammar=constraint
            )
            print(f"\n{title}: {message.splitlines()[0]}\n", flush=True)
            compare(generator, prompt, params)


def compare(generator: Generator, prompt: list[int], params: dg.SamplingParams) -> None:
    width = min(shutil.get_terminal_size().columns, 160) // 2 - 2
    columns, times, outputs = [], [], []
    for draft in (False, True):
        completion, characters = Completion(), []
        started = time.perf_counter()
        for update in generator.stream([prompt], params, draft=draft):
            completion.extend(update)
            for piece, drafted in zip(update.pieces, update.drafted, strict=True):
                characters += [(character, drafted) for character in piece]
        seconds, tokens = time.perf_counter() - started, len(completion.tokens)
        heading = [
            "With drafts" + " (in green)" * sys.stdout.isatty() if draft else "Without drafts",
            f"{tokens} tokens, {completion.steps} steps, {tokens / seconds:.1f} tokens/s",
            "-" * width,
        ]
        columns.append([line.ljust(width) for line in heading] + wrap(characters, width))
        times.append(seconds)
        outputs.append(completion.tokens)
    for left, right in itertools.zip_longest(*columns, fillvalue=" " * width):
        print(f"{left} | {right}".rstrip())
    verdict = "The same tokens" if outputs[0] == outputs[1] else "Different tokens"
    print(f"\n{verdict}, {times[0] / times[1]:.1f} times as fast.")


def wrap(characters: list[tuple[str, bool]], width: int) -> list[str]:
    """Lines of exactly `width` characters; on a terminal, the drafted ones are green."""
    lines: list[list[str]] = [[]]
    for character, drafted in characters:
        if character == "\n" or len(lines[-1]) == width:
            lines.append([])
        if character != "\n":
            green = drafted and sys.stdout.isatty()
            lines[-1].append(f"\x1b[32m{character}\x1b[0m" if green else character)
    return ["".join(line) + " " * (width - len(line)) for line in lines]


if __name__ == "__main__":
    main()
