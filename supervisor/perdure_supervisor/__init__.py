"""Supervisor trees, services, schedules, locks and limits, as ordinary durable code."""

from perdure_supervisor.scheduling.runtime import ScheduleNotFound
from perdure_supervisor.scheduling.schedules import ScheduleInfo, scheduled_at
from perdure_supervisor.scheduling.services import ServiceInfo
from perdure_supervisor.supervision.child import Child
from perdure_supervisor.supervision.policy import SupervisorGaveUp
from perdure_supervisor.supervision.supervisor import Supervisor
from perdure_supervisor.sync.limits import Limit
from perdure_supervisor.sync.locks import lock

__all__ = [
    "Child",
    "Limit",
    "ScheduleInfo",
    "ScheduleNotFound",
    "ServiceInfo",
    "Supervisor",
    "SupervisorGaveUp",
    "lock",
    "scheduled_at",
]
