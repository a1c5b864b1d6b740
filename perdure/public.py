"""Every name that is imported from `perdure`."""

import perdure_actors.public
import perdure_supervisor
from perdure.agents.budgets import BudgetExceeded
from perdure.agents.plans import Todo, plan
from perdure.agents.views import Streamed, View
from perdure.app import App
from perdure.approvals.request import require_approval
from perdure.approvals.types import (
    Approval,
    ApprovalNotFound,
    ApprovalRequest,
    Denied,
    Grant,
    ScopeRefused,
)
from perdure.integrations.common.pricing import NoPrice, set_price
from perdure.integrations.http.recording import record_http
from perdure.projects import Project
from perdure.projects.erasing import Erased
from perdure.versions import Version
from perdure_actors.public import *  # noqa: F403
from perdure_supervisor import *  # noqa: F403

__all__ = [
    "App",
    "Approval",
    "ApprovalNotFound",
    "ApprovalRequest",
    "BudgetExceeded",
    "Denied",
    "Erased",
    "Grant",
    "NoPrice",
    "Project",
    "ScopeRefused",
    "Streamed",
    "Todo",
    "Version",
    "View",
    "plan",
    "record_http",
    "require_approval",
    "set_price",
]
__all__ += perdure_actors.public.__all__
__all__ += perdure_supervisor.__all__
