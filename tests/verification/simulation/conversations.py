"""A scenario about taking messages, while all that can be done to a run is done to them."""

import asyncio
from contextlib import suppress

from perdure import Busy, ResumeRefused, RunNotFound
from tests.verification.simulation.checker import require
from tests.verification.simulation.past import outcome, patiently, rest
from tests.verification.simulation.program import Chat, app, meddle
from tests.verification.simulation.scenarios import pause

STYLES = ("steers", "debounces", "races", "hurries", "takes one")
DEEDS = ("cancel", "cancel", "force", "signal", "resume", "fresh", "delete")


class Conversation:
    def __init__(self, world, name):
        self.world, self.name, rng = world, name, world.rng
        self.keeps, self.style = rng.random() < 0.4, rng.choice(STYLES)
        self.deeds = [deed for deed in DEEDS if rng.random() < 0.4]
        self.say = world.placed(Chat.ref(name).keep if self.keeps else Chat.ref(name).say)
        self.runs, self.deleted, self.rejected = {}, set(), set()
        self.resumed = False

    async def send(self, text):
        rng = self.world.rng
        options = rng.choices(
            ({}, {"when_busy": "interrupt"}, {"when_busy": "reject"}, {"timeout": 500}),
            (10, 1, 1, 1),
        )[0]
        if rng.random() < 0.35:
            self.world.hurdles.add(text)
        try:
            self.runs[text] = await self.say.options(**options).send(text, self.style)
        except Busy:
            self.rejected.add(text)

    async def interfere(self):
        text, deed = self.world.rng.choice([*self.runs]), self.world.rng.choice(self.deeds)
        run = self.runs[text]
        if deed == "delete":
            self.deleted.add(text)
            self.world.deleted.add(run.id)
            await patiently(run.delete)
        elif deed in ("force", "fresh"):
            with suppress(ResumeRefused, RunNotFound):
                await patiently(lambda: run.cancel(force=True) if deed == "force" else afresh(run))
        else:
            await patiently(meddle, run, deed)

    async def outcomes(self):
        """Once all have ended, and nothing that was done to them is still under way."""
        while True:
            found = {text: await outcome(run) for text, run in self.runs.items()}
            records = self.world.stores.records("r").values()
            ours = (r for r in records if r.get("actor") == app.address(Chat, self.name))
            at_rest = all("ended" in r for r in ours) and not any("wanted" in r for r in records)
            if at_rest and found == {text: await outcome(run) for text, run in self.runs.items()}:
                return found
            await asyncio.sleep(0.2)

    async def check(self):
        """Each message is in the state once if it succeeded, as is all that its turn heard."""
        outcomes = await self.outcomes()
        said = (await patiently(app.state, Chat, self.name)).said
        account = f"{self.name} has {said}, after {outcomes}"
        require(not self.rejected & {*said}, "heard once", account)
        for text, got in outcomes.items():
            done = isinstance(got, list)
            require((got == "RunNotFound") == (text in self.deleted), "nothing lost", account)
            if done:
                require(got.count(text) == 1 and text in said, "heard once", account)
                others = (outcomes[other] for other in got if other not in self.deleted)
                require(all(other == got for other in others), "same outcome", account)
            # A fresh start builds on what a failure has kept.
            if not (self.keeps and "fresh" in self.deeds):
                may_be_there = done or self.keeps or text in self.deleted
                require(said.count(text) <= may_be_there, "heard once", account)
        if not self.deeds and self.style not in ("races", "hurries"):
            require(said == sorted(said) or self.resumed, "heard once", account)
        return [text for text, got in outcomes.items() if isinstance(got, str)]

    async def resume(self, run):
        self.resumed = True
        refusal = await patiently(meddle, run, "resume")
        is_there = run.id not in self.world.deleted
        require(refusal != "RunNotFound" or not is_there, "nothing lost", f"{run.id} is stranded")
        if refusal == "ResumeRefused" and "fresh" in self.deeds:
            with suppress(ResumeRefused):
                await patiently(afresh, run)


async def afresh(run):
    await run.resume(fresh=True)


async def conversations(world, name):
    rng, talk = world.rng, Conversation(world, name)
    world.expected.add(ResumeRefused.__name__)
    for n in range(rng.randint(3, 6)):
        await talk.send(f"{name}.{n}")
        if rng.random() < 0.6:
            await pause(world)
        if talk.deeds and rng.random() < 0.3:
            await talk.interfere()
    for _ in range(rng.randint(0, 2) if talk.deeds else 0):
        await pause(world)
        await talk.interfere()
    for _ in range(2):
        failed = await talk.check()
        if world.history:
            await rest(world)
        world.hurdles -= {text for text in talk.runs if rng.random() < 0.8}
        for text in rng.sample(failed, min(len(failed), 2)):
            await talk.resume(talk.runs[text])
            if talk.deeds and rng.random() < 0.4:
                await pause(world)
                await talk.interfere()
    await talk.check()


SCENARIOS = (conversations,)
