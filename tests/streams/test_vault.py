import copy
import datetime
import os
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from perdure_streams import vault as vault_module
from perdure_streams.codec.packing import pack
from perdure_streams.errors import ConfigError, LimitExceeded, Unreadable
from perdure_streams.protocol.limits import MIB
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.vault import (
    Vault,
    generate_seal_key,
    new_data_key,
    opened_size,
    unwrap_key,
    wrap_key,
)

KEY = new_data_key()
sanitizer = Sanitizer()
vault = Vault(KEY, sanitizer)


TEXT = "Rita Example has asthma. "
VALUES = {"tiny": None, "short": TEXT, "compressed": TEXT * 99, "random": os.urandom(300)}


def nonce_of(payload):
    """For a value that is not compressed."""
    return payload[5:17]


def test_values_come_back_exactly_and_are_not_stored_in_the_clear():
    other_process = Vault(KEY, Sanitizer())
    typed = {(1, 2): {Decimal("1.50")}, "at": datetime.date(2026, 1, 2), "note": TEXT}
    for value in [*VALUES.values(), typed, os.urandom(MIB), [TEXT] * 100_000]:
        payload = vault.seal(value, "a result")
        assert b"asthma" not in payload
        assert other_process.open(payload) == value


def test_sealing_adds_33_bytes_and_compresses_only_when_that_pays():
    for value in (None, TEXT, os.urandom(100_000)):
        assert len(vault.seal(value, "a result")) == len(pack(value)) + 33
    payload = vault.seal(TEXT * 1000, "a result")
    assert len(payload) < 200
    assert opened_size(payload) == len(pack(TEXT * 1000))


@pytest.mark.parametrize("name", VALUES)
def test_any_damage_is_noticed(name):
    payload = vault.seal(VALUES[name], "a result")
    for at in range(len(payload)):
        flips = [payload[:at] + bytes([payload[at] ^ 1 << n]) + payload[at + 1 :] for n in range(8)]
        for damaged in [payload[:at], *flips]:
            with pytest.raises(Unreadable):
                vault.open_packed(damaged)
    with pytest.raises(Unreadable, match="another app"):
        Vault(new_data_key(), sanitizer).open(payload)


def test_nothing_is_decompressed_that_this_app_did_not_seal(monkeypatch):
    foreign = Vault(new_data_key(), sanitizer).seal(bytes(MIB), "a result")
    monkeypatch.setattr(
        vault_module, "_decompress", lambda frame: pytest.fail("it was decompressed")
    )
    with pytest.raises(Unreadable):
        vault.open(foreign)


def test_the_limit_is_on_the_size_before_compression():
    with pytest.raises(LimitExceeded, match=r"The result is 2\.0 MiB, over the limit of 1 MiB"):
        vault.seal("x" * 2 * MIB, "The result", MIB)


def test_threads_share_a_vault_while_its_salt_changes(monkeypatch):
    monkeypatch.setattr(vault_module, "_POOLS_PER_SALT", 1)
    values = [*[0] * 1000, *(TEXT * n for n in range(1000))]
    with ThreadPoolExecutor(4) as pool:
        payloads = list(pool.map(lambda value: vault.seal(value, "a chunk"), values))
        assert list(pool.map(vault.open, payloads)) == values
    assert len({payload[1:5] for payload in payloads[:1000]}) > 3
    assert len(set(map(nonce_of, payloads[:1000]))) == 1000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_nonces_of_its_own():
    fresh = Vault(KEY, sanitizer)
    fresh.seal(0, "fills the pool")
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(write, fresh.seal(1, "a result"))
        finally:
            os._exit(0)
    os.close(write)
    with open(read, "rb") as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    assert fresh.open(theirs) == 1
    assert nonce_of(theirs) != nonce_of(fresh.seal(1, "a result"))


def test_a_copy_of_the_whole_process_uses_no_nonce_for_another_text():
    original = Vault(KEY, sanitizer)
    original.seal(0, "fills the pool")
    restored = copy.copy(original)
    restored._nonces = list(original._nonces)
    assert nonce_of(original.seal("yes", "")) != nonce_of(restored.seal("no", ""))


def test_a_note_is_sealed_and_is_shown_masked():
    note = vault.seal_as_text("Login with password=hunter22 failed")
    assert "Login" not in note
    assert vault.show_note(note) == "Login with password=[secret] failed"
    assert "damaged" in vault.show_note(note[:-9] + "é" + note[-8:])
    assert vault.show_note("As format 1 stored it") == "As format 1 stored it"


def test_digests_depend_on_the_key_and_value_but_not_on_order():
    digest = vault.digest({"a": 1, "b": 2})
    assert len(digest) == 16
    assert digest == Vault(KEY, sanitizer).digest({"b": 2, "a": 1})
    assert digest != vault.digest({"a": 1, "b": 2.0})
    assert digest != Vault(new_data_key(), sanitizer).digest({"a": 1, "b": 2})


def test_stored_data_stays_readable():
    fixed = Vault(bytes(range(32)), sanitizer)
    payload = "029dbcb6e619e57eff167087dbc5f6d1837fbdff383e5ec689da7e17c811d4787ed9e3c1e937"
    viewed = (
        "01000e81a370696ea85b7365637265745d11e6d8a812023c4ed3e79bd9ebc235ad940e18a115169e"
        "76ffc8fecf55f4f3069a771ff1f4c2e9c24ac92efd"
    )
    sealed = "07e6157587282342e8357133e85c5ac96dc5681cfa3027152e0cd8623b1da225d22d"
    compressed = (
        "0b000003eae615758782a4405efbe45baf6c07bf90abb13c50670f3d8fe84955ddbc55354d2baa69"
        "5eaf89059fd4c0b330738193701e92a06316"
    )
    values = [fixed.open(bytes.fromhex(p)) for p in ("002f", viewed, payload, sealed, compressed)]
    assert values == [47, {"pin": 999}, 47, 47, "a" * 999]
    assert fixed.digest("cats").hex() == "ae6dfe918297bcbd1b1bc4dbf0cded07"


@pytest.mark.parametrize(
    "seal_key", [generate_seal_key(), os.fsdecode(b"\xff") * 32], ids=["made", "odd"]
)
def test_a_wrapped_key_opens_only_with_its_seal_key(seal_key):
    wrapped = wrap_key(KEY, seal_key)
    assert KEY not in wrapped
    assert unwrap_key(wrapped, seal_key) == KEY
    with pytest.raises(ConfigError, match="Set PERDURE_SEAL_KEY"):
        unwrap_key(wrapped, generate_seal_key())
    with pytest.raises(Unreadable):
        unwrap_key(wrapped[:10], seal_key)


@pytest.mark.parametrize("use", [wrap_key, unwrap_key])
def test_a_short_seal_key_is_refused(use):
    with pytest.raises(ConfigError, match=r"at least 32.*perdure keygen"):
        use(KEY, "x" * 31)
