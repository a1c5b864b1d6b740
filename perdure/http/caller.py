"""Who is calling, and what is theirs."""

from dataclasses import dataclass
from typing import Protocol

from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol.ids import check_key

#: The limit of a project's or a session's name, which leaves room for a key after the prefix.
SCOPE_BYTES = 256
# The colon ends each part of a prefix. The slash and the tilde end the parts of a run's id.
_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", "/": "%2F", "~": "%7E"})


class Owned(Protocol):
    """A run, or a request for approval."""

    @property
    def project(self) -> str | None: ...
    @property
    def session(self) -> str | None: ...


@dataclass(frozen=True, slots=True)
class Caller:
    """What `authorize` returns. With neither a project nor a session, it reaches every run."""

    name: str
    project: str | None = None
    session: str | None = None
    may_approve: bool = False

    def __post_init__(self) -> None:
        check_key("The name of a caller", self.name)
        for part, value in (("project", self.project), ("session", self.session)):
            if value is not None:
                check_key(f"The {part} of a caller", value, SCOPE_BYTES)
        if type(self.may_approve) is not bool:
            raise InvalidArguments(f"may_approve is {self.may_approve!r}. Give True or False.")

    def scoped(self, key: str) -> str:
        """The actor's key or the task's id that this caller reaches as `key`."""
        if self.project is None and self.session is None:
            return key
        project, session = self.project or "", self.session or ""
        return f"{project.translate(_ESCAPES)}:{session.translate(_ESCAPES)}:{key}"

    def owns(self, item: Owned) -> bool:
        """Two projects may each have a session of one name, so a session needs both to match."""
        if self.session is None:
            return self.project in (None, item.project)
        return (self.project, self.session) == (item.project, item.session)
