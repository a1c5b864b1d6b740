import subprocess
import sys

import pytest
import redis

from perdure.testing.server import engine_of
from tests.support.servers import RedisServer
from tests.verification.simulation import faults, mutants, past
from tests.verification.simulation.engine import empty_engine
from tests.verification.simulation.world import SCENARIOS, simulate


def run(module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=mutants.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_a_batch_passes_and_each_seed_reproduces_alone():
    *prints, counts, total = run(
        "tests.verification.simulation", "--seeds", "0:150", "--fingerprints"
    )
    assert total.startswith("150 seeds passed")
    met = {item.rpartition(" ")[0] for item in counts.split(", ")}
    assert met >= {*faults.KINDS, *(play.__name__ for play in SCENARIOS)}
    assert met >= {*faults.ON_SQL, *(play.__name__ for play in past.SCENARIOS)}
    assert met >= {"messages taken", "steps that filled a cap", "budgets spent"}
    assert len({line.split()[2] for line in prints}) == 150
    assert (
        run("tests.verification.simulation", "--seeds", "140:150", "--fingerprints")[:10]
        == prints[140:]
    )


def test_the_operator_is_asked_about_payments_and_gives_both_answers():
    *_, counts, _ = run(
        "tests.verification.simulation", "--seeds", "0:80", "--play", "fresh_starts"
    )
    assert "parked payments told to keep" in counts
    assert "parked payments told to rerun" in counts


@pytest.mark.slow
def test_some_seeds_pass_on_postgresql():
    *_, total = run("tests.verification.simulation", "--seeds", "0:15", "--postgresql")
    assert total.startswith("15 seeds passed")


def test_the_simulations_commands_answer_as_a_real_servers_do():
    # Small hashes keep their fields in order, and so do the simulation's.
    with RedisServer(appendonly="no", hash_max_listpack_value=2**20) as server:
        real, compared = engine_of(server.client().connection_pool.get_connection()), []

        def answer(engine, command):
            try:
                reply = engine(*command)
            except redis.ResponseError as error:
                return type(error)
            return sorted(reply) if command[0] == "KEYS" else reply

        for seed in range(6):
            real("FLUSHALL")
            simulated = empty_engine()

            def both(*command, simulated=simulated):
                reply = answer(simulated, command)
                compared.append((command, reply, answer(real, command)))
                if isinstance(reply, type):
                    raise reply()
                return reply

            assert simulate(seed, both).failure is None
    assert len(compared) > 1000
    for command, simulated, actual in compared:
        assert simulated == actual, command


@pytest.mark.parametrize("mutant", mutants.MUTANTS, ids=lambda mutant: mutant.bug)
def test_a_planted_bug_still_applies_exactly_once(mutant):
    [path] = mutants.ROOT.glob(("" if mutant.path.startswith("perdure/") else "*/") + mutant.path)
    assert path.read_text().count(mutant.right) == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_planted_bug_is_caught():
    assert sum(
        line.startswith("caught") for line in run("tests.verification.simulation.mutants")
    ) == len(mutants.MUTANTS)
