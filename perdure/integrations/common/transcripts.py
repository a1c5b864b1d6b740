"""A model request as a transcript has it, with no credential in it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.integrations.common.credentials import MASK, Secrets, is_certain, may_be_credential
from perdure_actors.lowlevel import Repeated, Vault, handler_context, in_handler
from perdure_actors.public import current_step

#: The settings whose every value may be a credential, whatever it is called.
_OPAQUE = ("headers", "cookies", "cookie", "extra_query", "default_query")


def model_request(
    model: str,
    instructions: Any,
    messages: Repeated,
    tools: Sequence[Any],
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    """A tool is a dict from `function_tool`, or else a hosted tool's configuration."""
    masked = partial(_masked_configuration, _vault())
    given = {name: value for name, value in settings.items() if value is not None}
    return {
        "model": model,
        "instructions": instructions,
        "messages": messages,
        "tools": Repeated("tools", tools, partial(_tool, masked)) if tools else [],
        "settings": masked(given) if given else {},
    }


def function_tool(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    return {"name": name, "description": description, "parameters": parameters}


def _tool(masked: Callable[[Any], Any], tool: Any) -> Any:
    is_function = type(tool) is dict and tool.keys() == {"name", "description", "parameters"}
    return tool if is_function else masked(tool)


def _vault() -> Vault:
    if in_handler():
        return handler_context("An agent").vault
    run = current_step().run
    assert run is not None
    return run.vault


def as_json(value: Any) -> Any:
    """What is not data, such as a client, is known by its class."""
    return to_jsonable_python(value, exclude_none=True, bytes_mode="base64", fallback=_class_of)


def _class_of(value: Any) -> str:
    return f"<{(value if isinstance(value, type) else type(value)).__name__}>"


def _masked_configuration(vault: Vault, value: Any) -> Any:
    return without_credentials(vault, Secrets({}), as_json(value))


def without_credentials(vault: Vault, secrets: Secrets, value: Any) -> Any:
    """JSON, less what is a credential by its name, by its look, or by being one of `secrets`."""

    def masked(value: Any, are_parameters: bool = False) -> Any:
        if type(value) is str:
            return secrets.masked(value)
        if type(value) is list:
            return [masked(item) for item in value]
        if type(value) is not dict:
            return value
        return {
            secrets.masked(name): MASK
            if _is_credential(name, item) and not (are_parameters and type(item) is dict)
            else masked(item, name == "properties" and value.get("type") == "object")
            for name, item in value.items()
        }

    return vault.sanitizer.mask_secrets(masked(value))


def _is_credential(name: str, value: Any) -> bool:
    if not value or value is True:
        return False
    if type(value) is int or type(value) is float:
        return is_certain(name)
    return name.lower().endswith(_OPAQUE) or may_be_credential(
        name, value if type(value) is str else ""
    )
