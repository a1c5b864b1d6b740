"""An actor's live state while a worker has it, and the patches that store its changes."""

from typing import Any

from perdure_actors.api.actor import Actor, with_key
from perdure_actors.arguments.capture import LastList
from perdure_actors.arguments.list_cache import ListCache
from perdure_actors.model.definitions import ActorType
from perdure_actors.state.tracker import Tracker, load_state
from perdure_streams.codec.codec import flatten
from perdure_streams.errors import Unreadable
from perdure_streams.protocol.entries import Patch
from perdure_streams.protocol.limits import STATE_BYTES
from perdure_streams.vault import Vault


class NewerState(Unreadable):
    """The state was stored by a later version of the actor's class."""

    def __init__(self, message: str, version: int) -> None:
        super().__init__(message)
        self.version = version


def upgraded(kind: ActorType, state: dict[str, Any], version: int) -> dict[str, Any]:
    if version > kind.version:
        raise NewerState(
            f"The state of this {kind.name} is at version {version}, and the class here is at "
            f"{kind.version}. Use the newer code.",
            version,
        )
    if version in (0, kind.version):
        return state
    try:
        migrated = kind.cls.migrate(state, version)
        if not isinstance(migrated, dict):
            raise TypeError(f"it returned {type(migrated).__name__}, and not the new state")
        plain: dict[str, Any] = flatten(migrated, "the migrated state", STATE_BYTES)
        return plain
    except Exception as error:
        raise Unreadable(
            f"{kind.name}.migrate failed on state at version {version}: {error!r}. Correct it."
        ) from error


def read_only(kind: ActorType, key: str, state: dict[str, Any], version: int) -> Any:
    return with_key(load_state(kind.cls, upgraded(kind, state, version)), key)


class LiveState:
    """The object that handlers get as `self`, with what is needed to store or undo its changes."""

    def __init__(
        self, kind: ActorType, key: str, vault: Vault, state: dict[str, Any], version: int
    ) -> None:
        self.kind, self._key, self._vault = kind, key, vault
        self._tracker = Tracker(kind.cls, upgraded(kind, state, version), vault.state_limit)
        self._what = f"The state of {kind.name}"
        #: Whether the stream folds to something other than the baseline, so no patch would fit.
        self.adrift = version not in (0, kind.version)
        #: What is known of the long lists that its steps were given, such as a chat's history.
        self.list_cache = ListCache()
        self.last_lists: dict[str, LastList] = {}

    @property
    def instance(self) -> Actor:
        return with_key(self._tracker.instance, self._key)

    @property
    def stored(self) -> dict[str, Any]:
        return self._tracker.stored()

    @property
    def is_blank(self) -> bool:
        fields, instance = self.kind.cls.model_fields, self._tracker.instance
        return all(
            getattr(instance, name) == field.get_default(call_default_factory=True)
            for name, field in fields.items()
        )

    def patch(self) -> Patch | None:
        """What has changed, for the end of a run."""
        change = self._tracker.diff()
        return self._seal(change) if change or self.adrift else None

    def patch_and_undo(self) -> tuple[Patch | None, bytes]:
        """The same for a run that has failed, with the payload of an `Undo`."""
        undo: dict[str, Any] = {}
        if not (change := self._tracker.diff(undo=undo)):
            return None, b""
        return self._seal(change), self._vault.seal(undo, self._what, 2 * self._vault.state_limit)

    def undo(self, payload: bytes) -> Patch:
        self._tracker.apply(change := self._vault.open(payload))
        return self._seal(change)

    def checkpoint(self, recorded: Patch | None) -> Patch | None:
        """What has changed, in the middle of a run; nothing if that commit is being replayed."""
        change = self._tracker.diff(settle=False) or {}
        digest = self._vault.digest(self.stored if self.adrift else change)
        if recorded is None:
            return [*self._seal(change), digest]
        self.adrift = recorded[3] != digest
        return None

    def rollback(self) -> None:
        self._tracker.rollback()

    def _seal(self, change: Any) -> Patch:
        whole, self.adrift = self.adrift, False
        limit = 2 * self._vault.state_limit
        payload = self._vault.seal(self.stored if whole else change, self._what, limit)
        return [self.kind.version, whole, payload]
