"""What a browser keeps in place of the token: an expiry time, signed with the token."""

import hmac
import time

HEADER = "Perdure-Pass"
LIFETIME_SECONDS = 12 * 3600


def same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(), wanted.encode())


def new_pass(token: str) -> str:
    return _signed(token, str(round(time.time() + LIFETIME_SECONDS)))


def is_valid(given: str, token: str) -> bool:
    expiry = given.partition(".")[0]
    return same(given, _signed(token, expiry)) and time.time() < int(expiry)


def _signed(token: str, expiry: str) -> str:
    return f"{expiry}.{hmac.new(token.encode(), expiry.encode(), 'sha256').hexdigest()}"
