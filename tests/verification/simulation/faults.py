"""What goes wrong, and when. Faults follow activity, so that they fall where something happens."""

from collections import Counter

ON_WIRES = ("lost request", "late request", "lost reply", "silence")
ON_HOSTS = ("kill", "freeze", "isolation", "drain", "outage")
# Only in a seed that has a history store.
ON_SQL = ("lost SQL reply", "late SQL", "SQL outage")
KINDS = (*ON_WIRES, *ON_HOSTS, "lost notification")


class Faults:
    def __init__(self, world):
        self._world, self._rng = world, world.rng
        rng = world.rng
        # Each seed has only some kinds, since one kind can hide what another would find.
        kinds = [kind for kind in KINDS if rng.random() < (0.05 if kind == "silence" else 0.55)]
        self._on_wires = [kind for kind in kinds if kind in ON_WIRES]
        self._on_hosts = [kind for kind in kinds if kind in ON_HOSTS]
        self._deafens = "lost notification" in kinds
        self._rate = rng.choice((0.02, 0.05, 0.1))
        self._left = rng.choice((0, 2, 4, 6, 8, 10, 12, 14, 16, 20))
        self._on_sql = [kind for kind in ON_SQL if world.history and rng.random() < 0.6]
        self.armed = False
        self.counts = Counter()

    def _strikes(self, factor=1.0):
        return self.armed and self._left > 0 and self._rng.random() < self._rate * factor

    def _count(self, kind, process):
        self._left -= 1
        self.counts[kind] += 1
        self._world.note(process, "FAULT", kind)
        return kind

    def on_request(self, wire, words):
        # A mover's idle looks are so many that they would use the faults up.
        if (b"history_backlog" in words or words[0] == b"INFO") and self._rng.random() < 0.9:
            return None
        if self._on_wires and self._strikes():
            return self._count(self._rng.choice(self._on_wires), wire.process)
        self.on_activity(wire.process, 0.3)
        return None

    def on_sql(self, process):
        world = self._world
        if not (self._on_sql and not world.history.down and self._strikes(2.0)):
            self.on_activity(process, 1.0)
            return None
        kind = self._count(self._rng.choice(self._on_sql), process)
        if kind == "SQL outage":
            world.history.down = True
            world.scheduler.after(self._rng.uniform(0, 3), setattr, world.history, "down", False)
        return kind

    def on_notification(self, wire):
        if self._deafens and not wire.deaf and self._strikes():
            self._count("lost notification", wire.process)
            wire.deafen(self._rng.uniform(0, 1.5))

    def on_activity(self, process, factor):
        if self._on_hosts and self._strikes(factor):
            delay = self._rng.choice((0, 0.0002, 0.003, 0.03)) * self._rng.random()
            self._world.scheduler.after(delay, self._strike, process)

    def _strike(self, process):
        world, kind = self._world, self._rng.choice(self._on_hosts)
        host, later = world.hosts.get(process.name), world.scheduler.after
        if host is None or not process.alive or process.frozen or host.leaving.is_set():
            return
        self._count(kind, process)
        lasting = self._rng.choice((0.2, 1.5, 3.5)) * self._rng.uniform(0.5, 1)
        if kind == "kill":
            host.kill()
            later(lasting / 4, world.start_worker)
        elif kind == "drain":
            host.leaving.set()
            later(lasting / 4, world.start_worker)
        elif kind == "freeze":
            process.frozen = True
            later(lasting, process.thaw)
        elif kind == "isolation":
            host.network.isolated = True
            host.network.cut()
            later(lasting, setattr, host.network, "isolated", False)
        else:
            world.down = True
            for each in (world.client, *world.hosts.values()):
                each.network.cut()
            later(lasting / 3, setattr, world, "down", False)
