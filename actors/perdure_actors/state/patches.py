"""A state patch: what one commit changes in the stored state.

It is `{operation: {field: argument}}`, with the operations applied in this order:

    set       the field's whole value
    cut       where a stretch of a list that is to go starts and ends
    truncate  a list's new length
    remove    a dict whose keys are to go
    update    new items by key, or for a list by index
    extend    a list's new tail

Field names and dict keys stay keys throughout, because the sanitizer masks by key name.
"""

from typing import Any

from perdure_streams.errors import Unreadable

Patch = dict[str, dict[str, Any]]

_OPERATIONS = frozenset({"set", "cut", "truncate", "remove", "update", "extend"})


def apply_patch(state: dict[str, Any], patch: Any) -> None:
    """Changes `state` and its fields' outermost containers in place, and never the patch."""
    try:
        whole = patch.get("set", {})
        for name, value in whole.items():
            if type(name) is not str:
                raise TypeError
            state[name] = value.copy() if type(value) in (list, dict) else value
        if len(patch) > 1 or not whole:
            _edit_items(state, patch)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Unreadable(
            "A stored state patch is damaged, or does not follow from the state before it. "
            "Restore the data from a backup, or delete the actor."
        ) from None


def inverse(state: dict[str, Any], patch: Patch) -> Patch:
    """What undoes a patch that is about to be applied to this state. It shares parts with that."""
    undo: Patch = {}
    names = dict.fromkeys(name for fields in patch.values() for name in fields if name in state)
    for name in names:
        old, updated = state[name], patch.get("update", {}).get(name, {})
        if any(name in patch.get(how, ()) for how in ("set", "cut", "truncate", "remove")):
            undo.setdefault("set", {})[name] = old.copy() if type(old) in (list, dict) else old
            continue
        added = {key: None for key in updated if type(old) is dict and key not in old}
        if added:
            undo.setdefault("remove", {})[name] = added
        if replaced := {key: old[key] for key in updated if key not in added}:
            undo.setdefault("update", {})[name] = replaced
        if name in patch.get("extend", ()):
            undo.setdefault("truncate", {})[name] = len(old)
    return undo


def _edit_items(state: dict[str, Any], patch: Any) -> None:
    _expect(patch.keys() <= _OPERATIONS)
    for name, (start, end) in patch.get("cut", {}).items():
        _expect(type(state[name]) is list and 0 <= start < end <= len(state[name]))
        del state[name][start:end]
    for name, length in patch.get("truncate", {}).items():
        _expect(type(state[name]) is list and 0 <= length <= len(state[name]))
        del state[name][length:]
    for name, keys in patch.get("remove", {}).items():
        _expect(type(state[name]) is type(keys) is dict)
        for key in keys:
            del state[name][key]
    for name, items in patch.get("update", {}).items():
        target = state[name]
        for key, item in items.items():
            _expect(type(target) is dict or key >= 0)
            target[key] = item
    for name, tail in patch.get("extend", {}).items():
        _expect(type(state[name]) is type(tail) is list)
        state[name] += tail


def _expect(condition: bool) -> None:
    if not condition:
        raise TypeError
