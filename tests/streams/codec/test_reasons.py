"""Why a value was refused is said in words, which never quote it."""

from datetime import date
from uuid import UUID

import pytest
from pydantic import TypeAdapter, ValidationError

from perdure_streams.codec.codec import explain


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [(float, "number"), (int, "integer"), (bool, "boolean"), (UUID, "UUID"), (date, "date")],
)
def test_text_that_does_not_parse(kind, wanted):
    with pytest.raises(ValidationError) as raised:
        TypeAdapter(kind).validate_python("§ecret")
    reason = explain(raised.value)
    assert f"should be a valid {wanted}" in reason and "§" not in reason and "_" not in reason
