"""Removing decisions that wait for a worker although the runs that asked have gone.

A decision is mail to a shard, and has its reason and its author. A worker would hand it on and trim
it within moments, but a delete must not depend on one running.
"""

import asyncio
from typing import Any

from perdure.approvals.shards import SHARDS, ApprovalShard
from perdure_actors.lowlevel import Reader, entries


async def drop_moot_decisions(reader: Reader) -> None:
    await asyncio.gather(*(_drop_at(reader, shard) for shard in SHARDS))


async def _drop_at(reader: Reader, shard: str) -> None:
    address = ApprovalShard.ref(shard).order.target.address or ""
    mail: dict[str, bytes] = {}
    async for entry in reader.recent_entries(address):
        if isinstance(entry, entries.Message):
            mail[entry.run] = entry.payload
        elif isinstance(entry, entries.End):
            mail.pop(entry.run, None)
    decisions: dict[str, list[str]] = {}
    for run_id, payload in mail.items():
        order = reader.vault.open(payload)
        verb, request = order["verb"], order["details"].get("id")
        if _only_answers(order) or (verb == "grant" and request in decisions):
            decisions.setdefault(request, []).append(run_id)
        elif verb == "withdraw":
            # The last goes first, or a grant that has lost to a denial could take effect.
            for moot in reversed(decisions.pop(request, [])):
                await reader.take_back(moot)


def _only_answers(order: dict[str, Any]) -> bool:
    """A standing grant outlasts the request that it was given for."""
    return bool(order["verb"] == "deny" or order["details"].get("scope") == "once")
