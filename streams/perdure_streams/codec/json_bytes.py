"""Bytes in JSON are base64, at any depth.

Pydantic's default is UTF-8, which cannot carry an image, and takes base64 for the bytes themselves.
"""

from typing import Any

from pydantic import EncodedBytes
from pydantic_core import CoreConfig, core_schema

from perdure_streams.codec.coercion import rewritten

#: For what is outside any class. Pydantic reads both alphabets, and writes the URL-safe one.
BASE64 = CoreConfig(val_json_bytes="base64", ser_json_bytes="base64")

_CONFIGURED = ("model", "dataclass", "typed-dict")


def with_base64(schema: Any) -> Any:
    """A copy in which each class has that setting too, unless it has chosen an encoding."""
    return rewritten(schema, _changed)


def _changed(node: Any) -> Any:
    if node["type"] in _CONFIGURED:
        return node | {"config": BASE64 | node.get("config", {})}
    if node["type"] == "function-after":
        encoded = getattr(node["function"]["function"], "__self__", None)
        if isinstance(encoded, EncodedBytes):  # such as Base64Bytes, which must be decoded once
            written = core_schema.plain_serializer_function_ser_schema(
                lambda data: encoded.encode(data).decode()
            )
            text = core_schema.no_info_after_validator_function(
                str.encode, core_schema.str_schema()
            )
            return node | {"schema": text, "serialization": written}
    return node
