"""Check the model, its broken variants, and traces of real workers. Any surprise exits with 1."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.verification.model.checks import BROKEN, LARGE, LIMITS, SOUND
from tests.verification.model.conformance import check_traces
from tests.verification.model.recording import record


def must_hold(check, brief=True):
    verdict = check.run(brief)
    if not verdict.holds:
        sys.exit(f"{verdict.output}\nFAILED: {check}")
    return f"holds in {verdict.states:,} distinct states  {check}"


def must_fail(check, show=False):
    verdict = check.run()
    if verdict.holds:
        sys.exit(f"FAILED: there is no counterexample to {check}")
    return verdict.output if show else f"counterexample of {verdict.steps} states  {check}"


parser = argparse.ArgumentParser(prog="python -m tests.verification.model", description=__doc__)
only = parser.add_mutually_exclusive_group()
only.add_argument("--large", action="store_true", help="only the large configurations")
only.add_argument("--traces", action="store_true", help="only the traces of real workers")
only.add_argument(
    "--show",
    choices=(named := {check.broken or check.properties: check for check in BROKEN + LIMITS}),
    metavar="NAME",
    help="print the counterexample of one broken variant, or of one limit",
)
options = parser.parse_args()

if options.large:
    for check in LARGE:
        print(must_hold(check, brief=False), flush=True)
elif options.show:
    print(must_fail(named[options.show], show=True))
else:
    # Recording is mostly waiting for leases to lapse, so TLC works meanwhile.
    with ThreadPoolExecutor() as recorder, ThreadPoolExecutor(2) as checkers:
        recording = recorder.submit(record)
        if not options.traces:
            for judge, checks in ((must_hold, SOUND), (must_fail, BROKEN + LIMITS)):
                for line in checkers.map(judge, checks):
                    print(line, flush=True)
    check_traces(recording.result())
