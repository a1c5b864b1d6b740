"""Secrets and personal data that are known by the name they go under, as a key or in text."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from perdure_streams.redact.by_pattern import SECRET, Found
from perdure_streams.redact.regex import encode, regex


def _spellings(words: str) -> str:
    """`api_key` stands for apiKey, API-KEY and the rest."""
    return "(?i:" + "|".join(words.split()).replace("_", "[-_. ]?") + ")"


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name))


def _last_words(name: str) -> str:
    """Only where a word starts: `pin` is in card_pin and cardPin, and not in spin."""
    words = words_of(name)
    first, rest = words[0][0], "_".join(words)[1:]
    if not name.isascii():  # RE2 reads bytes here, so it cannot fold these letters itself
        whole = first + rest
        return _spellings(f"{whole} {whole.lower()} {whole.upper()} {whole.title()}")
    return rf"(?:(?:\b|_)(?i:{first})|[a-z0-9]{first.upper()}){_spellings(rest)}"


# A name counts when it ends in one of these, so max_tokens and password_policy do not.
_SECRETS = _spellings("""
    pass(?:words?|wd|_phrase|code) pwd (?:db|smtp|mail|user|admin|redis|ftp|proxy)_pass
    (?:api|access|secret|private|signing|encryption|master|seal|license|account|auth|ssh)_keys?
    (?:subscription|client|app|service|openai|anthropic|stripe|hmac|jwt|session|webhook)[-_]key
    (?:access|refresh|auth|api|bearer|session|bot)_token (?:access|refresh)_tokens
    (?:client|app|api|jwt|webhook|signing)_secret secret_string cvv cvc mnemonic seed_phrase
""")
# These are also everyday words, so in prose and code the value must also look like a secret.
_AMBIGUOUS = _spellings("token secrets? credentials? authorization auth cookies?")
_SUFFIX = _spellings(r"_(?:\d\d?|hash|value|base|confirm(?:ation)?|prod|b64)") + "?"
_NOT_SECRET = re.compile(
    rb"(?i)(?:page|next|continuation|sync|cancel|cancellation|max|min|num|per|first|last|stop"
    rb"|start|end|eos|bos|pad|unk|sep|cls|mask)[-_.]?token\Z"
)
_PERSONAL = _spellings("""
    e_mail(?:_address)? phone(?:_number)? ssn social_security_number passport_(?:number|no)
    date_of_birth birth_(?:date|day) (?:first|last|given|family|sur|maiden)_name
    (?:street|home|billing|shipping|postal|mailing)_address (?:card|account)_number credit_card
    iban (?:tax|national)_id
""")

_ASSIGNS = r"""(?:\\*["'])?\]?[ \t]{0,16}(?:=>|:=|[:=])[ \t]{0,16}"""
_QUOTED = (
    r"""b?"((?:[^"\\\n]|\\.)*)"""
    r"""|b?'((?:[^'\\\n]|\\.)*)"""
    r"""|\\"((?:[^"\\\n]|\\\\\\.|\\\\[^\\\n]|\\[^"\\\n])*)"""  # JSON inside a JSON string
    r"""|\\+["']((?:[^"'\\\n]|\\+[^"'\\\n])*)"""
    r"""|`([^`\n]*)"""
    r"""|\[(\\*["'][^\]\n]*)"""
)
_SCHEME = r"(?:(?i:bearer|basic|token|apikey|bot) {1,4})?"
_quoted = re.compile(_QUOTED.replace(")*)", ")*+)").encode()).match
_scheme = re.compile(_SCHEME.encode()).match
# Punctuation belongs to a bare value unless the value ends there or another name follows.
_bare = re.compile(
    rb"""((?:[^\s"'\\&;,)\]}<]|\\(?![nr"'\\])|<(?!/)|["'](?=\w)"""
    rb"""|[&;,)\]}]{1,8}+(?![\w.-]{1,40}=|[\s"'\\]|\Z))++)"""
).match
# These two look a bounded way ahead, which keeps a run of refused values linear.
_no_value = re.compile(
    rb"""["'](?:\)|, |\$\(|\$\{\w{1,64}\}["'])|\$[{(A-Z]|[=/]\w{0,9}[\s/]|\{"""
    rb"""|<[\w-]{1,64}>|\*\*\*|%[s(]|\[\[?secret\](?:[\s"'&;,)\]}]|\Z)"""
    rb"""|[A-Za-z_.]{1,64}[(\[](?:["')]|[a-z_.]{1,64}(?:[,)\]=]|\Z))|(?:self|os|args|settings)\."""
    rb"""|(?i:none|null|nil|true|false|undefined|str|string|bytes|int|bool|secretstr|optional"""
    rb"""|required|password|token|api_key|secret)(?:[\s,;)\]}]|\.?\Z)"""
).match
_token_like = re.compile(rb"(?=[^\s(\[]{6})[^\s(\[]{0,64}\d|[A-Za-z]{20}").match


class Names:
    """Finds the values that are given to certain names."""

    def __init__(self, names: str, mask: str, ambiguous: str = r"[^\x00-\xff]") -> None:
        self.mask = mask
        self.name = f"(?:{names}|({ambiguous})){_SUFFIX}"
        self.trigger = self.name + _ASSIGNS
        self.extent = self.trigger + rf"(?:(?:{_QUOTED})\\*.?|{_SCHEME}\S*)"

    @cached_property
    def _key(self) -> Any:
        return regex(self.name + r"\z")

    @cached_property
    def _trigger(self) -> Any:
        return regex(self.trigger)

    def has(self, key: str) -> bool:
        data = encode(key)
        match = self._key.search(data)
        return match is not None and not _is_harmless(data, match)

    def find(self, data: bytes, at: int) -> Iterator[Found]:
        while match := self._trigger.search(data, at):
            at = match.end()
            if not _is_harmless(data, match) and (value := self._value(data, match)):
                start, at = value.span(value.lastindex or 0)
                if start < at:
                    yield Found(start, at, self.mask, match.start())

    def _value(self, data: bytes, name: Any) -> re.Match[bytes] | None:
        return _quoted(data, name.end())


class SecretNames(Names):
    """Also takes a value without quotes, as in a URL, a header or a file of settings."""

    def __init__(self, more: Iterable[str]) -> None:
        names = [_SECRETS, *map(_last_words, ["pin", "otp", *more])]
        super().__init__("|".join(names), SECRET, _AMBIGUOUS)

    def _value(self, data: bytes, name: Any) -> re.Match[bytes] | None:
        at = name.end()
        if _no_value(data, at):
            return None
        if quoted := _quoted(data, at):
            return quoted
        if (scheme := _scheme(data, at)) and scheme[0]:
            return None if _no_value(data, scheme.end()) else _bare(data, scheme.end())
        in_prose = name.start(1) >= 0 and data[at - 1] in b" \t"
        return None if in_prose and not _token_like(data, at) else _bare(data, at)


def _is_harmless(data: bytes, name: Any) -> bool:
    start, end = name.span(1)
    if start < 0:
        return False
    return _NOT_SECRET.search(data, max(0, start - 13), end) is not None


PERSONAL_NAMES = Names(_PERSONAL, "[personal]")
