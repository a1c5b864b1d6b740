"""The queries, bodies and replies that are the same in every app's API."""

from datetime import datetime
from types import NoneType
from typing import Annotated, Any, Literal, NotRequired, get_args

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from perdure.approvals.types import Scope
from perdure_actors.model.status import Phase

LONGEST_WAIT_SECONDS = 300
PAGE, LARGEST_PAGE = 50, 500
YEAR_SECONDS = 365 * 86_400

Limit = Annotated[int, Field(ge=1, le=LARGEST_PAGE, description="The most to list.")]


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Query(Input):
    # `authorize` may have parameters of its own, since an EventSource can send no header.
    model_config = ConfigDict(extra="ignore")


class WaitQuery(Query):
    wait: float = Field(
        0, ge=0, le=LONGEST_WAIT_SECONDS, description="Seconds to wait for the run to end."
    )


class MessageQuery(WaitQuery):
    when_busy: Literal["queue", "reject", "interrupt"] = Field(
        "queue", description="What to do if the actor is at work."
    )


class RunsQuery(Query):
    phase: Phase | None = None
    name: str | None = Field(None, min_length=1, description="A task, or Type.handler.")
    tag: str | None = Field(None, description="A tag, as name=value. It may be repeated.")
    limit: Limit = PAGE
    cursor: str | None = Field(None, pattern="^[0-9]{1,16}$", description="A page's `next`.")


class EventsQuery(Query):
    after: str | None = Field(None, description="The id of the last event that was read.")
    descendants: bool = Field(False, description="Whether to include the runs below.")
    protocol: Literal["perdure", "ai-sdk"] = "perdure"


class ApprovalsQuery(Query):
    limit: Limit = PAGE


class GrantBody(Input):
    scope: Scope = "once"
    expires_in: float | None = Field(None, gt=0, le=100 * YEAR_SECONDS, description="Seconds.")


class DenyBody(Input):
    reason: str = Field("", max_length=10_000)


class RunState(TypedDict):
    id: str
    name: str
    phase: Phase
    #: The class of the exception that it failed with.
    error: NotRequired[str]


class RunReply(RunState):
    result: NotRequired[Any]


class ListedRun(TypedDict):
    id: str
    name: str
    phase: Phase
    project: str | None
    session: str | None
    created: datetime
    ended: datetime | None


class RunPage(TypedDict):
    runs: list[ListedRun]
    next: str | None


class PendingApproval(TypedDict):
    id: str
    tool: str
    args: Any
    masked: bool
    scopes: list[Scope]
    run_id: str
    project: str | None
    session: str | None
    created: datetime
    expires: datetime | None


class ApprovalPage(TypedDict):
    approvals: list[PendingApproval]


class Granted(TypedDict):
    id: str
    tool: str
    scope: Scope
    expires: datetime | None


class ProblemDetails(TypedDict):
    type: str
    title: str
    status: int
    code: str
    detail: str


def fields_of(source: object, shape: type) -> Any:
    """The reply of this shape, from the attributes of the same names."""
    return {name: getattr(source, name) for name in shape.__annotations__}


def given_type(field: FieldInfo) -> Any:
    """That of a query's parameter when it is there: a query has no way to say null."""
    kind: Any = field.annotation
    if NoneType in get_args(kind):
        kind = get_args(kind)[0]
    return Annotated[kind, *field.metadata] if field.metadata else kind
