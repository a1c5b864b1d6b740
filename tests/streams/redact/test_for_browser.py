"""In text for an end user only unmistakable secrets are masked, however the text is split."""

import random

import pytest

from perdure_streams.redact.sanitizer import Sanitizer

sanitizer = Sanitizer(patterns=[r"\bACME-\d{6}\b"])

RANDOM = "Zq8LmN3xVb7Kt2Wd9RfY4hJc6Ps1Ga5TuE0oXi8C"
JWT = f"eyJhbGciOiJIUzI1NiJ9.eyJ1cmwiOiJyLnBkZiJ9.{RANDOM}"

PROSE = [
    "To change your password: go to Account, then Security. Your new password is emailed to you.",
    "The token is expired. Authorization: required for every request. Cookie: chocolate=yes",
    "Here's the secret: practise daily. PIN: four digits. The API key was revoked2024.",
    "Set `OPENAI_API_KEY=your-key-here`, or pass --api-key sk-xxxxxxxxxxxxxxxxxxxxxxxx.",
    'client = Client(api_key="YOUR_API_KEY", password="correct horse")',
    'curl -u name:password -H "Authorization: Bearer YOUR_ACCESS_TOKEN" https://api.example.com',
    "Connect to postgresql://user:password@localhost:5432/shop with Basic Authentication2.",
    "The bearer of this letter, Dr Ng (ng@example.org, +44 20 7946 0958), speaks for ASIA-PACIFIC.",
    "See https://news.example/2024/sk-hynix-reports-record-results-for-2024 and sk-learn.",
    "A file starts with -----BEGIN PRIVATE KEY----- and must never be shared.",
    "Passwort: bitte ändern. パスワード: 設定を開いてください。",
    "https://b.s3.amazonaws.com/r.pdf?X-Amz-Credential=ASIAIOSFODNN7EXAMPLE%2F20300102%2Fs3"
    f"&X-Amz-Security-Token={RANDOM}%2B{RANDOM}&X-Amz-Signature={'0f3c' * 16}",
    f"https://b.s3.amazonaws.com/r.pdf?AWSAccessKeyId=AKIAIOSFODNN7EXAMPLE&Signature={RANDOM}%3D",
    f"https://a.blob.core.windows.net/c/r.pdf?sv=2022-11-02&sp=r&sig={RANDOM}%3D",
    f"[the report](https://x.supabase.co/storage/v1/object/sign/r.pdf?token={JWT})",
    f"https://files.example/download/{JWT}/r.pdf or https://shop.example/verify?code={RANDOM}",
]
SECRETS = [
    ("Use {}.", f"sk-ant-api03-{RANDOM}"),
    ("GITHUB_TOKEN={}", f"ghp_{RANDOM}"),
    ("https://maps.example/js?key={}&v=3", f"AIza{RANDOM[:35]}"),
    ("The id is {}, and", "AKIAIOSFODNN7EXAMPLE"),
    ("aws_secret_access_key = {}\n", RANDOM),
    ("Your session: {}", JWT),
    ("Authorization: Bearer {}", RANDOM),
    ("postgres://app:{}@db.internal/shop", "t0ps3cret"),
    ("bot 123456789:{} is", f"AA{RANDOM[:33]}"),
    ("-----BEGIN PRIVATE KEY-----\n{}END PRIVATE KEY-----", f"{RANDOM}\n{RANDOM}\nAb==\n-----"),
    ("Voucher {} is yours", "ACME-123456"),
]


@pytest.mark.parametrize(
    ("text", "shown"),
    [(text, text) for text in PROSE]
    + [(around.format(secret), around.format("[secret]")) for around, secret in SECRETS],
)
def test_prose_and_links_arrive_whole_and_keys_do_not(text, shown):
    assert sanitizer.for_browser(text) == shown
    rng, masker = random.Random(text), sanitizer.stream(for_browser=True)
    for most in (1, 4, 30):
        pieces, at = [], 0
        while at < len(text):
            pieces.append(masker.feed(text[at : (at := at + rng.randint(1, most))]))
        assert "".join(pieces) + masker.flush() == shown
