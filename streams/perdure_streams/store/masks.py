"""The secret names and patterns that are stored with an app, so that all its processes mask alike.

A process only ever adds its own. One with older code, or with none, must not unmask anything.
"""

from perdure_streams.errors import Unreadable
from perdure_streams.redact.sanitizer import Rule
from perdure_streams.store.operations.requester import Requester
from perdure_streams.store.operations.transfer import swap_masks
from perdure_streams.vault import Vault


def rules_in(vault: Vault, masks: str) -> set[Rule]:
    try:
        return set(vault.open_text(masks)) if masks else set()
    except Unreadable:
        raise Unreadable(
            "The app's stored secret names and patterns are damaged. Store them anew with "
            "`perdure reset-masks`."
        ) from None


async def share(store: Requester, vault: Vault, masks: str) -> str:
    """Add this process's rules to `masks`, the stored ones, and mask by all. Returns them."""
    while not (rules := rules_in(vault, masks)) >= vault.sanitizer.own_rules:
        rules |= vault.sanitizer.own_rules
        vault.sanitizer.use_stored(rules)  # which refuses them if they are too many together
        masks = await swap_masks(store, masks, vault.seal_as_text(sorted(rules)))
    vault.sanitizer.use_stored(rules)
    return masks


async def refresh(store: Requester, vault: Vault) -> None:
    """Take up the rules that others have added since this process connected."""
    vault.sanitizer.use_stored(rules_in(vault, await swap_masks(store, "", "")))


async def reset(store: Requester, vault: Vault, masks: str) -> None:
    """Replace the stored rules by this process's own."""
    own = vault.seal_as_text(sorted(vault.sanitizer.own_rules))
    while masks != own:
        masks = await swap_masks(store, masks, own)
