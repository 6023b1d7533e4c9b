"""A language model's tokenizer and chat template, in two files beside its artifact. Reading them needs no torch."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from turbine_te.errors import ArtifactError, InputError


def tokenizer_paths(artifact: Path) -> tuple[Path, Path]:
    return artifact.with_name(f"{artifact.name}.tokenizer.json"), artifact.with_name(f"{artifact.name}.chat.json")


def load_pretrained_tokenizer(source: str) -> Any:
    """One of transformers' own classes, or None if the source has no tokenizer."""
    import transformers
    from transformers.utils.hub import cached_file

    names = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
    if not any(cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in names):
        return None
    return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None
    special_tokens: dict[str, Any]  # by the names that templates use, such as eos_token

    @staticmethod
    def of(pretrained: Any) -> "Tokenizer | None":
        """None unless the `tokenizers` library does its work."""
        if not hasattr(pretrained, "backend_tokenizer"):
            return None
        template = pretrained.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        return Tokenizer(pretrained.backend_tokenizer, template, dict(pretrained.special_tokens_map))

    @staticmethod
    def beside(artifact: Path) -> "Tokenizer":
        vocabulary, chat = tokenizer_paths(artifact)
        try:
            return Tokenizer(tokenizers.Tokenizer.from_buffer(vocabulary.read_bytes()), **json.loads(chat.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise ArtifactError(
                f"cannot read the tokenizer in '{vocabulary}' and '{chat.name}': {getattr(error, 'strerror', error)}",
                remedy="keep those files beside the artifact, or pass --tokenizer",
            ) from error

    def save_beside(self, artifact: Path) -> None:
        vocabulary, chat = tokenizer_paths(artifact)
        vocabulary.write_text(self.backend.to_str(), "utf-8")
        chat.write_text(json.dumps({"chat_template": self.chat_template, "special_tokens": self.special_tokens}))

    @property
    def end_ids(self) -> list[int]:
        found = self.backend.token_to_id(self.special_tokens.get("eos_token") or "")
        return [] if found is None else [found]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.backend.no_truncation()
        self.backend.no_padding()
        ids: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """The template is the repository's code, so it runs in a sandbox, with what transformers gives it."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        # These tags only mark the answers, for training.
        template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", self.chat_template or "")
        names = {**self.special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            text = sandbox.from_string(template).render(names, messages=messages)
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template failed: {error}", remedy="--raw goes without it") from error
        return self.encode(text, add_special_tokens=False)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
