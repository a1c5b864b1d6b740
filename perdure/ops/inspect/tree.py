"""A run's tree of children, as plain data that is fit to show."""

import asyncio
from collections.abc import Container, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import islice

from perdure.ops.inspect.timeline import existing_run
from perdure.ops.inspect.views import sanitized
from perdure_actors.client.listing import Filter, candidates
from perdure_actors.client.queries import status_of
from perdure_actors.model.status import Phase, Status
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

MOST_NODES = 200
MOST_DEPTH = 16
TROUBLE = (Phase.PARKED, Phase.FAILED)
# Of each of those phases, in a tree that is too large: the runs that are looked at, and added.
MOST_SEARCHED, MOST_ADDED = 500, 20


@dataclass
class Node:
    """One run in a tree, with its children."""

    status: Status
    #: "supervised", "detached" or empty.
    bond: str = ""
    children: list["Node"] = field(default_factory=list)
    #: Whether it has children that were left out.
    more: bool = False

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Node"]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)

    @property
    def troubled(self) -> list[Status]:
        """The parked and failed descendants below which nothing is wrong: the likely causes."""
        found = []
        for child in self.children:
            found += child.troubled or [child.status] * (child.status.phase in TROUBLE)
        return found


async def tree(store: Store, run_id: str, most: int = MOST_NODES) -> Node:
    """The run and up to `most` of its descendants, the nearest first.

    Parked and failed ones are added beyond that, and their branches are put at the top.
    """
    record = await existing_run(store, run_id, most + 1)
    root = _node(record, store)
    level, seen = [(root, record.children)], {run_id}
    for depth in range(MOST_DEPTH + 1):
        wanted: list[tuple[Node, str]] = []
        for node, children in level:
            # A run can await one that is elsewhere in the tree, or above it.
            new = [child for child in children if child not in seen]
            taken = new[: most + 1 - len(seen) if depth < MOST_DEPTH else 0]
            node.more = len(taken) < len(new) or len(children) > most
            wanted += ((node, child) for child in taken)
            seen.update(taken)
        each = most + 1 if len(seen) <= most else 1
        records = await asyncio.gather(*(reading.run_record(store, id, each) for _, id in wanted))
        level = []
        for (parent, _), found in zip(wanted, records, strict=True):
            if found is not None:
                parent.children.append(_node(found, store))
                level.append((parent.children[-1], found.children))
    if any(node.more for _, node in root.walk()):
        await _add_trouble(store, root)
    for _, node in root.walk():
        node.children.sort(key=lambda child: not (child.status.phase in TROUBLE or child.troubled))
    return root


async def _add_trouble(store: Store, root: Node) -> None:
    nodes, status = {node.status.id: node for _, node in root.walk()}, root.status
    for phase in TROUBLE:
        # The first finds descendants at any depth, and the second children among many failures.
        recent = Filter(phase, since=status.created, until=status.ended)
        for where in (recent, Filter(phase, parent=status.id)):
            found = await _search(store, where)
            records = await _with_ancestors(store, found, nodes)
            chains = (_chain(run_id, records, nodes) for run_id in found)
            for chain in islice(filter(None, chains), MOST_ADDED):
                for record in reversed(chain):
                    nodes[record.id] = _node(record, store)
                    nodes[record.id].more = record is not chain[0]
                    nodes[record.parent or ""].children.append(nodes[record.id])


async def _search(store: Store, where: Filter) -> list[str]:
    found, looked_at = [], 0
    async with aclosing(candidates(store, where)) as each:
        async for _, status in each:
            if status is not None and status.parent:
                found.append(status.id)
            if (looked_at := looked_at + 1) >= MOST_SEARCHED:
                break
    return found


async def _with_ancestors(
    store: Store, ids: list[str], known: Container[str]
) -> dict[str, RunRecord]:
    records: dict[str, RunRecord] = {}
    for _ in range(MOST_DEPTH):
        wanted = {run_id for run_id in ids if run_id not in known and run_id not in records}
        level = await reading.run_records(store, list(wanted))
        records |= level
        ids = [record.parent for record in level.values() if record.parent]
    return records


def _chain(run_id: str, records: dict[str, RunRecord], known: Container[str]) -> list[RunRecord]:
    """The run and its ancestors, up to one that is in the tree. Empty if none is."""
    chain: list[RunRecord] = []
    while run_id not in known:
        if run_id not in records or len(chain) >= MOST_DEPTH:
            return []
        chain.append(records[run_id])
        run_id = records[run_id].parent or ""
    return chain


def _node(record: RunRecord, store: Store) -> Node:
    status = replace(status_of(record, store.vault), children=[])
    return Node(sanitized(status, store.vault.sanitizer), record.bond)
