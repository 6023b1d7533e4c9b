"""`turbine-te generate`."""

import io
import sys
from argparse import Namespace

from tokenizers.decoders import DecodeStream

from turbine_te.cli.calls import load_artifact
from turbine_te.cli.terminal import note
from turbine_te.cli.tokenizer import Tokenizer, load_pretrained_tokenizer
from turbine_te.errors import InputError, UsageError
from turbine_te.llm import generate


def main(options: Namespace) -> None:
    run = load_artifact(options)
    if (model := run.manifest.language_model) is None:
        raise UsageError(f"'{options.artifact}' is not a language model with a cache", remedy="call it with `run`")
    tokenizer = _tokenizer(options)
    is_chat = bool(tokenizer.chat_template) and not options.raw
    ids = _prompt(tokenizer, options, is_chat=is_chat)
    # The last token that is generated takes no room in the cache.
    count = options.max_new_tokens if options.evict else min(options.max_new_tokens, model.max_length + 1 - len(ids))
    remedy = "export with a larger --max-length" + (", or pass --evict" if model.can_evict else "")
    if len(ids) > model.max_length and not options.evict:
        raise InputError(f"the prompt has {len(ids)} tokens, and the cache holds {model.max_length}", remedy=remedy)

    stops = [*model.end_ids, *tokenizer.end_ids]
    sampling = {name: vars(options)[name] for name in ("temperature", "top_k", "top_p", "seed", "evict")}
    # A continuation's first word may begin with a space, which a decoder drops at the start of a text.
    stream = DecodeStream([] if is_chat else ids, skip_special_tokens=True)
    for token in generate(run, ids, count, stop_ids=stops, **sampling):
        if token in stops:
            print()
            return
        print(stream.step(tokenizer.backend, token) or "", end="", flush=True)
    print(flush=True)
    if count < options.max_new_tokens:
        note(f"Stopped, since the cache of {model.max_length} tokens is full: {remedy}.")


def _tokenizer(options: Namespace) -> Tokenizer:
    if options.tokenizer is None:
        return Tokenizer.beside(options.artifact)
    if found := Tokenizer.of(load_pretrained_tokenizer(options.tokenizer)):
        return found
    raise UsageError(f"'{options.tokenizer}' has no tokenizer that the tokenizers library can run")


def _prompt(tokenizer: Tokenizer, options: Namespace, *, is_chat: bool) -> list[int]:
    if options.system is not None and not is_chat:
        raise UsageError(
            "--system needs a chat template, and " + ("--raw drops it" if options.raw else "there is none")
        )
    text = _read_prompt() if options.prompt is None else options.prompt
    if not text:
        raise InputError("the prompt is empty")
    if not is_chat:
        return tokenizer.encode(text)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": text}])


def _read_prompt() -> str:
    if sys.stdin.isatty():
        note("Type the prompt, and end it with Ctrl-D.")
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"the prompt is not UTF-8: {error}") from error
