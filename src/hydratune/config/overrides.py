"""Settings as Hydra overrides, and overrides as users type them."""

import re
import shlex
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

# Their values are words from users' files, in which `${...}` means nothing.
LITERAL_KEYS = (
    *("data.text", "data.text_pair", "data.label", "data.prompt", "data.answer", "data.sheet"),
    *("data.label_names", "data.label_separator", "data.joiner"),
)


def as_typed(override: str) -> str:
    """Hydra's grammar has no room for values such as `;` or `reviews (1).csv` unless they are quoted."""
    key, equals, value = override.partition("=")
    if not equals or key.startswith("-") or re.fullmatch(r"[\w./-]*", value, re.ASCII):
        return override
    is_literal = key.lstrip("+") in LITERAL_KEYS and "${" in value
    try:
        [parsed] = OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        return f"{key}={value_text(value) if is_literal else QuotedString(value, Quote.single).with_quotes()}"
    if not is_literal:
        return override
    values = parsed.sweep_iterator() if parsed.is_sweep_override() else [parsed.value()]
    return f"{key}={','.join(map(value_text, values))}"


def value_text(value: Any, escaped: bool = True) -> str:
    """What Hydra reads back as exactly `value`. Leave it not `escaped` where `as_typed` will see to `${`."""
    match value:
        case None | bool():
            return {None: "null", True: "true", False: "false"}[value]
        case list():
            return f"[{','.join(value_text(item, escaped) for item in value)}]"
        case dict():
            names = (re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(name)) for name in value)
            pairs = (f"{name}:{value_text(item, escaped)}" for name, item in zip(names, value.values(), strict=True))
            return f"{{{','.join(pairs)}}}"
        case QuotedString():
            return value_text(value.text, escaped)
        case str() if not _is_bare_word(value):
            text = uninterpolated(value) if escaped else value
            return QuotedString(text, Quote.double).with_quotes()  # the shell's own quotes are single
    return str(value)


def uninterpolated(value: Any) -> Any:
    """With each `${` escaped, so that OmegaConf resolves it to `value`."""
    match value:
        case list():
            return [uninterpolated(item) for item in value]
        case dict():
            return {name: uninterpolated(item) for name, item in value.items()}
        case str():
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def command_line(name: str, overrides: list[str]) -> str:
    return shlex.join(["python", "-m", f"experiments.{name}", *overrides])


def _is_bare_word(text: str) -> bool:
    is_word = re.fullmatch(r"[a-z/][\w./|-]*|(?=.*[a-df])[\da-f]+", text, re.ASCII | re.IGNORECASE)
    return bool(is_word) and text.lower() not in ("null", "true", "false", "inf", "nan")
