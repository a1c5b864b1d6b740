"""The operations example, as its README runs it, with the past in PostgreSQL."""

import os
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT
from tests.support.servers.base import reserve_port

STORY = """\
Photo: Noted: A dent (1 images)
MCP: Noted: A1 was shipped (1 images)
Schedule: Noted: scheduled (1 images)
Within the cap: Noted: Hello (0 images)
Sub-agents: ['Noted: Shipping of C3? (0 images)', 'Noted: Stock of C3? (0 images)']
Refund: Gladly: "refunded" (1 images)
Webhook: Gladly: P9 (0 images)
Over the cap: waiting
Topped up: Gladly: Hello again (0 images)
Report: Noted: Report on returns (0 images)
Found by its order: True
Fork: Gladly: "refunded" (1 images)
The bank has paid: [{'order': 'A1', 'cents': 500}]
Erased: 4 chats and 1 schedule
Left: ['globex::main']
"""


@pytest.mark.slow
def test_the_story_outlasts_a_kill_and_a_deploy_and_pays_once(postgres_url, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
    env |= {"PERDURE_DATA": str(tmp_path / "data"), "PERDURE_HISTORY_URL": postgres_url}
    with reserve_port() as holder:
        env["PORT"] = str(holder.getsockname()[1])
        command = [sys.executable, "-m", "examples.operations.story"]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, STORY), done.stderr
