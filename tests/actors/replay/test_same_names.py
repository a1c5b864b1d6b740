"""Two functions never share a record, whatever their names, and one that moves keeps its own."""

import gc
import secrets

import pytest

from perdure import App, RunParked, step, wait_signal
from tests.actors.runs import outcome, until


class Deploys:
    """Each release stands for a new process, which has only the steps of its own code."""

    def __init__(self, app):
        self.app, self.sent, self.name = app, [], "notify_" + secrets.token_hex(4)

    def step(self, place):
        """`place` is `module`, `module.function`, or `module:constant` for a closure."""
        module, _, constant = place.partition(":")
        module, _, function = module.partition(".")
        names = {"__name__": module, "sent": self.sent}
        function = function or self.name
        if constant:
            source = "def make(via):\n async def send(user: str) -> str:\n  {}\n return send\n"
            exec(source.format("sent.append(via); return via"), names)
            return step(names["make"](place), name=self.name)
        exec(
            f"async def {function}(user: str) -> str: sent.append({place!r}); return {place!r}",
            names,
        )
        return step(names[function], name=self.name)

    async def release(self, declared, calls, then):
        gc.collect()
        steps = {place: self.step(place) for place in declared}
        version = App(self.app.name, self.app.url)

        @version.task
        async def job() -> list[str]:
            answers = [await steps[place](user) for place, user in calls]
            await wait_signal("first")
            await wait_signal("second")
            return answers

        try:
            async with version.worker():
                return await then(await job.options(id="run").spawn())
        finally:
            steps.clear()


async def leave_waiting(run):
    await until(run, "the signal first")


async def finish(run):
    await run.signal("first")
    await run.signal("second")
    return await outcome(run)


@pytest.fixture
def deploys(app):
    return Deploys(app)


PAIRS = [("email", "sms"), ("shop.by_email", "shop.by_sms"), ("shop:email", "shop:sms")]


@pytest.mark.parametrize(("old", "new"), PAIRS)
@pytest.mark.parametrize("policy", ["keep", "rerun"])
async def test_a_namesake_added_in_front_parks_until_told(deploys, old, new, policy):
    await deploys.release([old], [(old, "ann")], leave_waiting)

    async def decide(run):
        await run.signal("first")
        with pytest.raises(RunParked, match=r"Two (steps have this name|functions are named)"):
            await outcome(run)
        assert deploys.sent == [old]
        await run.resume(on_divergence=policy)
        await until(run, "the signal second")

    async def end(run):
        await run.signal("second")
        return await outcome(run)

    code = [old, new], [(new, "ann"), (old, "ann")]
    await deploys.release(*code, decide)
    answers = await deploys.release(*code, end)
    # To keep is to say that the record is the new call's, so the old function's call is new.
    assert answers == ([new, old] if policy == "rerun" else [old, old])
    assert deploys.sent == [old, answers[0]]


@pytest.mark.parametrize(("old", "new"), PAIRS[:2])
@pytest.mark.parametrize("change", ["swapped", "added behind", "added with other arguments"])
async def test_steps_of_one_name_are_told_apart(deploys, old, new, change):
    before = [(old, "ann"), (new, "ann")] if change == "swapped" else [(old, "ann")]
    after = {
        "swapped": [(new, "ann"), (old, "ann")],
        "added behind": [(old, "ann"), (new, "ann")],
        "added with other arguments": [(new, "bob"), (old, "ann")],
    }[change]
    await deploys.release([old, new], before, leave_waiting)
    assert await deploys.release([old, new], after, finish) == [place for place, _ in after]
    assert deploys.sent == [old, new]


@pytest.mark.parametrize(
    ("old", "new"), [("shop", "billing"), ("shop.old", "shop.new"), ("shop:v1", "shop:v2")]
)
async def test_a_function_that_has_moved_or_been_edited_keeps_its_records(deploys, old, new):
    await deploys.release([old], [(old, "ann"), (old, "ann")], leave_waiting)
    assert await deploys.release([new], [(new, "ann"), (new, "ann")], finish) == [old, old]
    assert deploys.sent == [old, old]


async def test_a_move_parks_if_another_function_could_be_the_one_that_moved(deploys):
    await deploys.release(["email"], [("email", "ann")], leave_waiting)
    with pytest.raises(RunParked, match=r"(?s)of email\..*of mail\."):
        await deploys.release(["mail", "sms"], [("mail", "ann")], finish)
    assert deploys.sent == ["email"]


TWINS = """
def make(verb):
    @step
    async def act(order: str) -> str:
        return verb
    return act

class Api:
    def __init__(self, host):
        self.host = host

    async def delete(self, order: str) -> str:
        return self.host

refund, replace = make("refund"), make("replace")
staging, production = (step(Api(host).delete, name="delete") for host in ("staging", "production"))

@app.task
async def job() -> str:
    @step
    async def {local}(order: str) -> str:
        return order

    answer = await {call}
    await wait_signal("go")
    return answer
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("refund('o')", "replace('o')"),
        ("staging('o')", "production('o')"),
        ("bill('o')", "pay('p')"),
    ],
)
async def test_a_call_that_is_switched_to_a_twin_parks(fleet, old, new):
    def deploy(call):
        local = "pay" if call.startswith("pay") else "bill"
        return fleet.deploy(TWINS.format(call=call, local=local), replace=True), fleet.start()

    code, worker = deploy(old)
    async with code.app:
        await until(run := await code.job.spawn(), "the signal go")
        worker.crash()
        deploy(new)
        with pytest.raises(RunParked, match="no longer makes the calls"):
            await run.signal("go")
            await outcome(run)
