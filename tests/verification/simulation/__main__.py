"""Run seeds: python -m tests.verification.simulation --seeds 0:1000. It exits 1 if any fails."""

import argparse
import gc
import os
import sys
import time
from collections import Counter


def seeds(text):
    first, _, stop = text.partition(":")
    chosen = range(int(first), int(stop) if stop else int(first) + 1)
    if not chosen:
        raise ValueError(text)
    return chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:1000", help="N, or A:B without B")
    parser.add_argument("--first", action="store_true", help="stop at the first failure")
    parser.add_argument("--trace", action="store_true", help="print every command and stream")
    parser.add_argument("--fingerprints", action="store_true", help="print a digest of each seed")
    parser.add_argument("--history", action="store_true", help="give every seed a history store")
    parser.add_argument("--postgresql", action="store_true", help="the same, in PostgreSQL")
    parser.add_argument("--play", metavar="NAME", help="play only this scenario")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of sets of strings
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    if not options.postgresql:
        return run(options, None)
    from tests.support.servers import PostgresServer

    with PostgresServer() as server:
        return run(options, server.create_database())


def run(options, url):
    from tests.verification.simulation.world import simulate

    counts, failed, ran = Counter(), 0, 0
    gc.freeze()
    for seed in options.seeds:
        history = options.history or bool(url)
        outcome = simulate(seed, None, options.trace, history, url, options.play)
        counts, ran = counts + outcome.counts, ran + 1
        if options.fingerprints:
            print(f"fingerprint {seed} {outcome.fingerprint}")
        if outcome.failure:
            failed += 1
            print(f"seed {seed}: {outcome.failure}", flush=True)
            if options.first:
                break
    print(", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())))
    print(
        f"{ran - failed:,} seeds passed, {failed:,} failed, in {time.process_time():.0f} s of CPU"
    )
    return 1 if failed else 0


sys.exit(main())
