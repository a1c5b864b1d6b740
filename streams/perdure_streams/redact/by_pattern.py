"""Secrets and personal data that are known by their look."""

import re
import string
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from perdure_streams.redact.regex import regex

SECRET = "[secret]"


class Found(NamedTuple):
    """Bytes `start` to `end` are to be masked. The match that found them begins at `clue`."""

    start: int
    end: int
    mask: str
    clue: int


class Shape:
    """A pattern whose group, or else whole match, is masked if it passes `check`."""

    def __init__(
        self,
        pattern: str,
        mask: str = SECRET,
        check: Callable[[bytes], object] = bool,
    ) -> None:
        self.trigger = self.extent = pattern
        self._mask = mask
        self._check = check

    @cached_property
    def _regex(self) -> Any:
        return regex(self.trigger)

    def find(self, data: bytes, at: int) -> Iterator[Found]:
        group = self._regex.groups
        for match in self._regex.finditer(data, at):
            start, end = match.span(group)
            if self._check(data[start:end]):
                yield Found(start, end, self._mask, match.start())


def _count(data: bytes, characters: str) -> int:
    return len(data) - len(data.translate(None, characters.encode()))


def _not_words(token: bytes) -> bool:
    """Tells a token from a name such as sk-learn-compatible-estimators."""
    return bool(_count(token, string.digits) or _count(token, string.ascii_uppercase) > 4)


def _not_variable(value: bytes) -> bool:
    return not re.fullmatch(rb"\$\{\w+\}|\$[A-Z_]+|\{[\w.]*\}|<[\w-]+>|%s|\*+", value)


def _is_basic_login(value: bytes) -> bool:
    return value.endswith(b"=") or _count(value[1:], string.ascii_uppercase + string.digits) > 3


def _is_base64(run: bytes) -> bool:
    """Tells base64 from paths, long names and hexadecimal by its mix of cases."""
    upper = _count(run, string.ascii_uppercase) / len(run)
    lower = _count(run, string.ascii_lowercase) / len(run)
    if _count(run, "_-") > len(run) / 8:
        return False
    if len(run) >= 200 and upper > 0.2 and _count(run, string.hexdigits + "\r\n") < len(run):
        return True
    return lower > 0.1 and upper > (0.2 if _count(run, string.digits) else 0.3)


def _passes_luhn(number: bytes) -> bool:
    digits = [digit - 48 for digit in reversed(number.translate(None, b" -"))]
    return (sum(digits[::2]) + sum(2 * d - 9 * (d > 4) for d in digits[1::2])) % 10 == 0


def _passes_mod_97(iban: bytes) -> bool:
    text = iban.replace(b" ", b"").decode()
    return int("".join(str(int(c, 36)) for c in text[4:] + text[:4])) % 97 == 1


def _is_mailbox(address: bytes) -> bool:
    return not address.startswith(b"git@") and not address.endswith((b".png", b".jpg", b".webp"))


# In JSON and in URLs a word may start right after an escape that ends in a letter or digit.
_START = r"(?:\b|_|\\[nrt]|%[0-9A-F]{2})"
_ALNUM = "[A-Za-z0-9]"
_BASE64 = "[A-Za-z0-9+/=]"
_RUN = r"[\w+/-]"
_BREAK = r"""(?:[\s"'>#]|\\+[nr])"""

_PREFIXED = [
    rf"gh[pousr]_{_ALNUM}{{30,}}",  # GitHub
    r"github_pat_\w{22,}",
    r"gl(?:pat|rt|dt|ptt)-[\w-]{20,}",  # GitLab
    r"(?:xox[abeprs]|xapp)-\d[\w-]{9,}",  # Slack
    rf"(?:[sr]k_(?:live|test)|whsec)_{_ALNUM}{{16,}}",  # Stripe
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}",  # Google
    r"pypi-AgE[\w-]{20,}",
    r"SG\.[\w-]{20,}\.[\w-]{20,}",  # SendGrid
    r"AGE-SECRET-KEY-1[A-Z0-9]{20,}",
]
_SHORT_PREFIXED = [
    r"sk-[\w-]{20,}",  # OpenAI, Anthropic and those that copy them
    rf"(?:hf|gsk|npm|r8|shpat|shpss|dop_v1|lin_api|ntn|sbp|pcsk|lsv2_pt)_{_ALNUM}{{30}}\w*",
    rf"(?:xai|pplx|tvly|tvly-dev)-{_ALNUM}{{30,}}",
    r"(?:hvs\.|nvapi-|dckr_pat_)[\w-]{24,}",
    r"dapi[0-9a-f]{32,}",  # Databricks
]
_AWS_KEY_ID = r"(?:AKIA|ASIA)[A-Z0-9]{16,}"
_JWT = r"eyJ[\w-]{8,}\.[\w-]*\.[\w.-]{8,}|eyJ[\w-]{8,}\.eyJ[\w.-]*"  # and JWE
_URL_PASSWORD = r"""://[^\s:/"]*:([^\s/"]+)@"""
_BEARER = r"[Bb]earer +([\w.~+/=-]{12,})"
_WEBHOOK = Shape(r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})")
_PRIVATE_KEY = Shape(
    rf"PRIVATE KEY(?: BLOCK)?-----{_BREAK}*"
    rf"((?:(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*{_BREAK}+)*"
    rf"{_BASE64}{{16,}}(?:(?:{_BREAK}+|\\/){_BASE64}{{16,}})*"
    rf"(?:(?:{_BREAK}+{_BASE64}{{1,15}}){{1,2}}{_BREAK}*-----)?)"
)

SECRET_SHAPES = [
    Shape("|".join([*_PREFIXED, _JWT])),
    Shape(f"{_START}({'|'.join([*_SHORT_PREFIXED, _AWS_KEY_ID])})", check=_not_words),
    Shape(r"\d{8}:(AA[\w-]{30,})"),  # Telegram
    _WEBHOOK,
    Shape(_URL_PASSWORD, check=_not_variable),
    Shape(r"[?&](?i:sig|signature|x-amz-signature|x-goog-signature|key|code)=([\w%+/=.~-]{16,})"),
    Shape(_BEARER, check=_not_words),
    Shape(rf"Basic +({_BASE64}{{12,}})", check=_is_basic_login),
    Shape(r"""(?i:cookie): *([\w.-]+=(?:"[^\s"]*")?(?:; +[\w.-]+=|="[^\s",}]+"|[^\s"'])*)"""),
    Shape(r"""curl (?:\S+ +){0,6}?(?:-u|--user) +["']?[\w.@-]*:([^\s"']+)""", check=_not_variable),
    Shape(
        r"""--(?:[a-z]+-)?(?:password|token|api-key|secret) +("[^"\n]+"?|'[^'\n]+'?|[^\s-]\S*)""",
        check=_not_variable,
    ),
    Shape(r"<(?i:password|secret|token|api_?key)>([^<\n]+)</", check=_not_variable),
    Shape(r"(?i:password|passcode|api key|token) (?:is|was):? +(\S{6,})", check=_not_words),
    _PRIVATE_KEY,
]


class _NotInLink(Shape):
    """Leaves alone what is part of a link, as a key's id or a JWT is in a signed one."""

    def find(self, data: bytes, at: int) -> Iterator[Found]:
        for place in super().find(data, at):
            if not _IN_LINK.search(data, max(place.start - 24, 0), place.start):
                yield place


def _is_random(token: bytes) -> bool:
    """Tells a key from a slug such as sk-hynix-results-for-2024, and from YOUR_API_KEY."""
    return _not_words(token) and re.search(rb"[A-Za-z0-9]{16}", token) is not None


_IN_LINK = re.compile(rb"(?:[?&;][\w-]+=|/)\Z")

#: What is masked in text for an end user, where a wrong guess would spoil the answer.
UNMISTAKABLE_SHAPES = [
    Shape("|".join(_PREFIXED)),
    Shape(f"{_START}({'|'.join(_SHORT_PREFIXED)})", check=_is_random),
    _NotInLink(f"{_START}({_AWS_KEY_ID})"),
    _NotInLink(_JWT),
    Shape(rf"""(?:aws_secret_access_key|AWS_SECRET_ACCESS_KEY)[ "'=:]{{1,6}}({_BASE64}{{40}})"""),
    Shape(r":(AA[\w-]{33,})", check=_is_random),  # Telegram
    _WEBHOOK,
    Shape(_URL_PASSWORD, check=lambda value: _not_variable(value) and _not_words(value)),
    Shape(_BEARER, check=_is_random),
    _PRIVATE_KEY,
]

PERSONAL_SHAPES = [
    Shape(r"[\w.+%'-]*\w(?:@|%40)(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}", "[email]", _is_mailbox),
    Shape(r"(?:^|[^\w.]|\\n)(\+[1-9](?:[ ()-]{0,2}\d){8,14})\b", "[phone]"),
    Shape(rf"(?:\([2-9]\d\d\) ?|{_START}[2-9]\d\d[.-])\d{{3}}[.-]\d{{4}}\b", "[phone]"),
    Shape(rf"{_START}([0-8]\d\d-\d\d-\d{{4}})\b", "[ssn]"),
    Shape(
        r"(?:^|[^\w.-]|\\n)((?:[456]\d|2[2-7]|35)\d\d(?:[ -]?\d{4}){3}"
        r"|3[47]\d\d[ -]?\d{6}[ -]?\d{5})\b",
        "[card]",
        _passes_luhn,
    ),
    Shape(r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b", "[iban]", _passes_mod_97),
    Shape(rf";base64,({_BASE64}{{8,}})", "[base64]"),
    Shape(
        rf"{_RUN}{{40,}}(?:\r?\n{_RUN}{{40,}})*(?:\r?\n{_BASE64}*=)?=*",
        "[base64]",
        _is_base64,
    ),
]
