"""`draftgram generate`: answers one prompt with a transformers model."""

from __future__ import annotations

import argparse
import dataclasses
import io
import os
import sys
import time
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from draftgram.cli.grammar_options import add_grammar_options, grammar_spec
from draftgram.cli.inputs import add_corpus_option, load_corpora
from draftgram.kernels.checks import check_int
from draftgram.kernels.errors import DraftgramError, InputError
from draftgram.kernels.limits import MAX_NODES
from draftgram.kernels.runtime.device import resolve_device
from draftgram.kernels.status import Status
from draftgram.sampler.params import SamplingParams

if TYPE_CHECKING:
    from draftgram.integrations.transformers import Completion, Update

_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"

_SAMPLING: dict[str, tuple[type, float | None, str]] = {
    "max_tokens": (int, 512, "stop after this many tokens"),
    "min_tokens": (int, 0, "do not stop before this many tokens"),
    "temperature": (float, 0, "0 is greedy"),
    "top_k": (int, 0, "keep the likeliest N tokens; 0 keeps all"),
    "top_p": (float, 1, "keep the likeliest tokens up to this probability"),
    "min_p": (float, 0, "keep tokens with this share of the top probability"),
    "repetition_penalty": (float, 1, "above 1, tokens seen before get less likely"),
    "frequency_penalty": (float, 0, "subtracted for each time a token was generated"),
    "presence_penalty": (float, 0, "subtracted once if a token was generated"),
    "seed": (int, None, "the same seed gives the same text"),
}

_FAILURES = {
    Status.BAD_LOGITS: "the model's logits held NaN or infinity; try --dtype float32",
    Status.GRAMMAR_FAILED: "the grammar allowed no token of this model's vocabulary",
}


def register(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "answer a prompt with a transformers model"
    parser = commands.add_parser("generate", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="the user's message, or - to read it from standard input")
    add("--model", required=True, metavar="NAME_OR_DIR", help="a Hugging Face name, or a folder")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: CUDA if there is one)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="(default: float32 on the CPU, the checkpoint's on CUDA)",
    )
    template = parser.add_mutually_exclusive_group().add_argument
    template("--system", metavar="TEXT", help="a system message")
    template("--raw", action="store_true", help="continue PROMPT, without the chat template")

    add = parser.add_argument_group("drafting").add_argument
    add_corpus_option(add)
    add("--nodes", type=int, default=32, metavar="N", help="the widest tree (default: 32)")
    add("--no-draft", action="store_true", help="decode one token a step")

    add = parser.add_argument_group("sampling").add_argument
    for name, (kind, default, text) in _SAMPLING.items():
        add(
            f"--{name.replace('_', '-')}",
            type=kind,
            default=default,
            metavar="N" if kind is int else "X",
            help=f"{text} (default: {'random' if default is None else default})",
        )
    add_grammar_options(parser)


def _run(args: argparse.Namespace) -> int:
    # All that can be checked without the model is, since loading it may take minutes.
    params = SamplingParams(**{name: getattr(args, name) for name in _SAMPLING})
    check_int("--nodes", args.nodes, 1, MAX_NODES)
    device = resolve_device(args.device)
    spec = grammar_spec(args)
    text = _read_prompt(args)
    for path in args.corpus:
        path.stat()

    from draftgram.integrations.transformers import Generator

    model, tokenizer = _load(args.model, args.dtype, device)
    prompt = text if args.raw else _chat(tokenizer, args.system, text)
    with warnings.catch_warnings(action="ignore"):
        generator = Generator(model, tokenizer, max_batch=1, max_nodes=args.nodes)
    with generator:
        if generator.fallback_reason and not args.no_draft:
            _note(f"this model decodes without drafts: {generator.fallback_reason}")
        if spec is not None and (grammar := generator.sampler.grammars.compile(spec)):
            params = dataclasses.replace(params, grammar=grammar)
            if grammar.unenforced:
                _note(f"not enforced: {', '.join(grammar.unenforced)}")
        load_corpora(generator.drafter, args.corpus)
        started = time.perf_counter()
        completion = _show(generator.stream([prompt], params, draft=not args.no_draft))
        _report(completion, time.perf_counter() - started)
    if completion.status not in (Status.STOPPED, Status.LENGTH):
        raise DraftgramError(_FAILURES.get(completion.status, completion.status.name))
    return 0


def _read_prompt(args: argparse.Namespace) -> str:
    try:
        text: str = sys.stdin.read() if args.prompt == "-" else args.prompt
        (text + (args.system or "")).encode()  # Undecodable bytes arrive as lone surrogates.
    except UnicodeError:
        raise InputError("the prompt is not valid UTF-8") from None
    if not text:
        raise InputError("the prompt is empty")
    return text


def _load(name: str, dtype: str | None, device: torch.device) -> tuple[Any, Any]:
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise InputError(f"the model folder {name} does not exist")
    dtype = dtype or ("float32" if device.type == "cpu" else "auto")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return model.to(device), tokenizer
    except Exception as error:  # A bad name or damaged file raises from any of five libraries.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DraftgramError(f"cannot load the model {name}: {cause}") from None


def _chat(tokenizer: Any, system: str | None, text: str) -> list[int]:
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template: pass --raw to continue the prompt")
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": text})
    try:
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # The template is a program, which may refuse a system message.
        raise InputError(f"the model's chat template refused the prompt: {error}") from None
    ids: list[int] = tokenizer.encode(chat, add_special_tokens=False, verbose=False)
    return ids


def _show(updates: Iterable[Update]) -> Completion:
    from draftgram.integrations.transformers import Completion

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    completion = Completion()
    for update in updates:
        completion.extend(update)
        for piece, drafted in zip(update.pieces, update.drafted, strict=True):
            sys.stdout.write(f"{_GREEN}{piece}{_PLAIN}" if colour and drafted and piece else piece)
        sys.stdout.flush()
    if not completion.text.endswith("\n"):
        print(flush=True)
    return completion


def _report(completion: Completion, seconds: float) -> None:
    tokens, steps = len(completion.tokens), completion.steps
    ending = "; cut off at the token limit" if completion.status == Status.LENGTH else ""
    print(
        f"{tokens} tokens in {steps} steps ({tokens / steps:.2f} a step), "
        f"{tokens / seconds:.1f} tokens/s{ending}",
        file=sys.stderr,
    )


def _note(text: str) -> None:
    print(f"draftgram: {text}", file=sys.stderr)
