import os
import subprocess
import sys
from pathlib import Path


def test_the_research_example(server, seal_key):
    example = Path(__file__).parents[2] / "examples" / "research.py"
    environment = os.environ | {"PERDURE_URL": server.url}
    done = subprocess.run(
        [sys.executable, example], env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    assert "5 of 6 sources answered" in done.stdout and "Model calls: 12" in done.stdout
