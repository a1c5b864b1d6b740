------------------------------- MODULE Actor -------------------------------
(* One actor, the workers that compete for it, and the world that its steps  *)
(* act on. An action of the server is one operation of the Lua script.       *)
(* Comments name the code that each action stands for.                       *)
EXTENDS Naturals, Sequences

CONSTANTS
    Workers,
    Program,  \* for each message, its handler's calls: "step", "once", and at most one "wait"
    Capped,   \* whether its project has a cap on slots. Caps.tla has where the seats come from
    Faults,   \* how many faults one behaviour may have
    Broken    \* "" for the protocol as it is, or the name of a deliberate mistake

VARIABLES
    log,      \* the actor's stream
    server,   \* its record, its place in a line or its ready entry, its seat and its timers
    worker,   \* each worker's memory, and its call in flight
    began,    \* the steps whose body has ever begun: the effects outside Redis
    faults

state == <<log, server, worker, began>>
vars == <<log, server, worker, began, faults>>

Messages == DOMAIN Program
None == [none |-> TRUE]

\* An entry is a fact and the lease that wrote it, which is 0 unless an owner did. A fact is a
\* kind, a message, and the place of a call in its handler.
Entry(k, m, s, by) == [f |-> <<k, m, s>>, by |-> by]
Facts(entries) == {entries[i].f : i \in DOMAIN entries}
Least(S) == IF S = {} THEN 0 ELSE CHOOSE x \in S : \A y \in S : x <= y

\* Replay: all that a handler does next is a function of facts. Below, \E x \in {e} is a LET that
\* TLC evaluates only once.
Current(F) == Least({m \in Messages : <<"message", m, 0>> \in F /\ <<"end", m, 0>> \notin F})
Active(F) == \E m \in Messages : <<"start", m, 0>> \in F /\ <<"end", m, 0>> \notin F
Answered(F, m, s) == (IF Program[m][s] = "wait" THEN <<"signal", m, 0>> ELSE <<"step", m, s>>) \in F
NextCall(F, m) == Least({s \in DOMAIN Program[m] : ~Answered(F, m, s)})
Waits(F, m, s) == Program[m][s] = "wait" \/ (<<"retry", m, s>> \in F /\ <<"fired", m, s>> \notin F)
Runnable(entries) ==
    \E F \in {Facts(entries)} : \E m \in {Current(F)} \ {0} : \E s \in {NextCall(F, m)} :
        IF <<"start", m, 0>> \notin F \/ s = 0 THEN TRUE ELSE ~Waits(F, m, s)
Logged(k, m, s) == <<k, m, s>> \in Facts(log)

Idle == [up |-> TRUE, grant |-> None, lease |-> 0, seen |-> 0, fresh |-> FALSE,
         out |-> <<>>, phases |-> <<>>, seated |-> FALSE, release |-> "no", body |-> None,
         call |-> None]

Init ==
    /\ log = <<>>
    /\ server = [ready |-> "none", holder |-> None, fence |-> 0, leases |-> 0, news |-> 0,
                 seat |-> FALSE, timers |-> {}]
    /\ worker = [w \in Workers |-> Idle]
    /\ began = {}
    /\ faults = 0

-----------------------------------------------------------------------------
(* The server. *)

\* An actor that is ready is in a "line", or has an entry in the ready stream, "held" or an "orphan".
Enqueued(sv) == IF sv.ready = "none" THEN [sv EXCEPT !.ready = "line"] ELSE sv

\* delivery.lua, deliver
Deliver(sv, k, m, s) ==
    LET told == IF k = "message" THEN sv ELSE [sv EXCEPT !.news = Len(log) + 1]
    IN /\ log' = Append(log, Entry(k, m, s, 0))
       /\ server' = IF (k = "message" /\ Active(Facts(log))) \/ sv.fence # 0 THEN told ELSE Enqueued(told)
       /\ UNCHANGED <<worker, began>>

Send(F) == \E m \in {Least({n \in Messages : <<"message", n, 0>> \notin F})} \ {0} :
    Deliver(server, "message", m, 0)

Signal(F, m) ==
    /\ <<"message", m, 0>> \in F /\ <<"signal", m, 0>> \notin F
    /\ {s \in DOMAIN Program[m] : Program[m][s] = "wait"} # {}
    /\ Deliver(server, "signal", m, 0)

\* timers.lua, wake_run
Fire(t) == t \in server.timers /\ Deliver([server EXCEPT !.timers = @ \ {t}], "fired", t[1], t[2])

\* claims.lua, claim. One that is in a line is admitted to the stream in the same call, with a seat.
\* An orphan comes with none. The worker may still believe in an earlier lease of its own.
Claim(w) ==
    LET lease == server.leases + 1
    IN /\ worker[w].up /\ server.ready \in {"line", "orphan"}
       /\ Broken = "ClaimSkipsOrphans" => server.ready = "line"
       /\ server' = [server EXCEPT !.ready = IF Broken = "AckAtClaim" THEN "none" ELSE "held",
                                   !.holder = w, !.fence = lease, !.leases = lease,
                                   !.seat = Capped /\ server.ready = "line"]
       /\ worker' = [worker EXCEPT ![w].grant = [lease |-> lease, top |-> Len(log), fresh |-> TRUE]]
       /\ UNCHANGED <<log, began>>

\* workers.lua, evict. It may hit a worker that is alive: safety owes nothing to the heartbeat.
Evict(w) ==
    /\ server.ready = "held" /\ server.holder = w
    /\ server' = [server EXCEPT !.ready = "orphan", !.holder = None, !.fence = 0,
                                !.seat = @ /\ Broken = "EvictKeepsSeat"]
    /\ log' = IF Active(Facts(log)) THEN Append(log, Entry("takeover", Current(Facts(log)), 0, 0))
              ELSE log
    /\ UNCHANGED <<worker, began>>

\* leases.lua, release
Released(sv, F, c) ==
    LET more == \/ c.release = "again"
                \/ sv.news > c.seen /\ Broken # "ReleaseIgnoresNews"
                \/ Current(F) # 0 /\ ~Active(F) /\ Broken # "ReleaseIgnoresMail"
    IN [sv EXCEPT !.ready = IF more THEN "line" ELSE "none", !.holder = None, !.fence = 0,
                  !.seat = FALSE]

\* effects.lua, phase. A run that goes on with no seat asks for one, and the cap may have none.
Last(phases) == IF phases = <<>> THEN "" ELSE phases[Len(phases)]
Seated(sv, c) == IF c.phases = <<>> THEN sv ELSE [sv EXCEPT !.seat = Last(c.phases) = "running"]
AsksForSeat(c) ==
    \E i \in DOMAIN c.phases :
        c.phases[i] = "running" /\ IF i = 1 THEN ~server.seat ELSE c.phases[i - 1] = "waiting"
Refused(sv, F, c) ==
    CASE Broken = "RefusalKeepsFence" -> [sv EXCEPT !.ready = "line", !.seat = FALSE]
      [] Broken = "RefusalOnlyReleases" -> Released(sv, F, c)
      [] OTHER -> Released(sv, F, [c EXCEPT !.release = "again"])

\* commit.lua, under main.lua. `kept` is the record of this call's number; Calls.tla has the rest.
CarryOut(w) ==
    LET c == worker[w].call
        holds(sv) == sv.fence = c.lease \/ Broken = "NoFence"
        writes == holds(server) /\ (~c.kept \/ Broken = "NoCallNumbers")
        retries == {f \in Facts(c.entries) : f[1] = "retry" /\ Broken # "NoRetryTimer"}
        armed == [server EXCEPT !.timers = @ \cup {<<f[2], f[3]>> : f \in retries}]
    IN /\ log' = IF writes THEN log \o c.entries ELSE log
       /\ \/ server' = IF ~writes THEN server
                       ELSE IF c.release = "no" THEN Seated(armed, c) ELSE Released(armed, Facts(log'), c)
          \/ writes /\ AsksForSeat(c) /\ server' = Refused(armed, Facts(log'), c)
       /\ worker' = [worker EXCEPT ![w].call.kept = @ \/ writes,
                                   ![w].call.reply = [held |-> holds(server'), top |-> Len(log')]]
       /\ UNCHANGED began

Serve(w) == worker[w].call # None /\ worker[w].call.reply = None /\ CarryOut(w)

\* The reply was lost, and batcher.py has sent the same call again.
Resend(w) == worker[w].up /\ worker[w].call # None /\ worker[w].call.reply # None /\ CarryOut(w)

-----------------------------------------------------------------------------
(* A worker. It may pause for any length of time between two actions. *)

Become(w, next) == worker' = [worker EXCEPT ![w] = next] /\ UNCHANGED <<log, server, began>>
Owns(w) == worker[w].lease # 0
Working(w) == Owns(w) /\ worker[w].release = "no"

Read(w) ==
    LET read == SubSeq(log, 1, worker[w].seen)
    IN IF Broken = "NoReplay"
       THEN SelectSeq(read, LAMBDA e : e.f[1] # "step" \/ e.by = worker[w].lease)
       ELSE read
Uncommitted(w) ==
    Facts(IF worker[w].call = None THEN worker[w].out ELSE worker[w].call.entries \o worker[w].out)
Write(w, k, m, s) == [worker[w] EXCEPT !.out = Append(@, Entry(k, m, s, worker[w].lease))]

\* dispatcher.py, _report. To the seat, a run's end is a wait. With no cap, phases do not matter.
Told(me, phase) == IF Capped THEN [me EXCEPT !.phases = Append(@, phase), !.seated = FALSE] ELSE me
Tell(w, phase) == Capped /\ Working(w) /\ worker[w].body = None /\ Become(w, Told(worker[w], phase))
Asking(w) ==
    Last(IF worker[w].call = None THEN worker[w].phases ELSE worker[w].call.phases \o worker[w].phases)
        = "running"

\* worker.py, activate
Activate(w) ==
    LET g == worker[w].grant
    IN g # None /\ Become(w, [Idle EXCEPT !.lease = g.lease, !.seen = g.top, !.fresh = g.fresh])

\* committer.py, notified. Nothing forces this to happen: notifications may be lost.
Hear(w) ==
    /\ Working(w) /\ worker[w].seen < Len(log) /\ log[worker[w].seen + 1].by = 0
    /\ Become(w, [worker[w] EXCEPT !.seen = @ + 1])

\* attempts.py, cleared and _execute
Clear(w, m, s, own) ==
    LET body(at) == [m |-> m, s |-> s, at |-> at]
    IN /\ Broken # "NoLeaseCheck" => worker[w].fresh
       /\ Capped => worker[w].seated \/ (Broken = "StepBeforeSeat" /\ Asking(w))
       /\ Broken # "NoBarrier" => <<"end", m - 1, 0>> \notin own
       /\ IF Program[m][s] = "once"
          THEN Become(w, [Write(w, "begun", m, s) EXCEPT !.body = body("marked")])
          ELSE Become(w, [worker[w] EXCEPT !.body = body("cleared")])

\* dispatcher.py, _begin and _finish. The next run starts before the last one's end is committed,
\* but none of its steps does. An outcome counts only once it has been read back.
Advance(w) ==
    /\ Working(w) /\ worker[w].body = None
    /\ \E read \in {Facts(Read(w))}, own \in {Uncommitted(w)} : \E known \in {read \cup own} :
       \E m \in {Current(known)} \ {0} :
       \E s \in {NextCall(IF Broken = "OutcomeBeforeCommit" THEN known ELSE read, m)} :
          IF <<"start", m, 0>> \notin known THEN Become(w, Write(w, "start", m, 0))
          ELSE IF s = 0 THEN Become(w, Told(Write(w, "end", m, 0), "waiting"))
          ELSE IF Waits(known, m, s) THEN worker[w].seated /\ Tell(w, "waiting")
          ELSE /\ <<"step", m, s>> \notin own
               /\ IF <<"begun", m, s>> \in read /\ Broken # "BegunIgnored"
                  THEN Become(w, Write(w, "step", m, s))  \* OutcomeUnknown
                  ELSE \/ Clear(w, m, s, own)
                       \/ ~worker[w].seated /\ ~Asking(w) /\ Tell(w, "running")

\* The body's first instruction. Nothing is checked here.
Run(w) ==
    LET b == worker[w].body
    IN /\ b # None /\ b.at # "running"
       /\ b.at = "marked" /\ Broken # "BodyBeforeBegun" => <<"begun", b.m, b.s>> \notin Uncommitted(w)
       /\ worker' = [worker EXCEPT ![w].body.at = "running"]
       /\ began' = began \cup {<<b.m, b.s>>}
       /\ UNCHANGED <<log, server>>

\* attempts.py, _record. A step fails at most once here.
Record(w, k) ==
    LET b == worker[w].body
    IN /\ b # None /\ b.at = "running"
       /\ k = "retry" => Program[b.m][b.s] = "step" /\ <<k, b.m, b.s>> \notin Facts(Read(w))
       /\ Become(w, [Write(w, k, b.m, b.s) EXCEPT !.body = None])

\* activation.py, release: with nothing to do, or else asking to be queued again.
Release(w, how) ==
    /\ Working(w) /\ worker[w].body = None
    /\ how = "idle" => worker[w].call = None /\ worker[w].out = <<>> /\ ~Runnable(Read(w))
    /\ Become(w, [worker[w] EXCEPT !.release = how])

\* committer.py, write. A commit with nothing in it asks whether the lease holds, and what is new.
Flush(w) ==
    LET me == worker[w]
    IN /\ Owns(w) /\ me.call = None
       /\ Become(w, [me EXCEPT !.out = <<>>, !.phases = <<>>, !.call =
              [lease |-> me.lease, seen |-> me.seen, entries |-> me.out, release |-> me.release,
               phases |-> me.phases, fresh |-> TRUE, kept |-> FALSE, reply |-> None]])
MustFlush(w) ==
    LET me == worker[w] IN ~(me.out = <<>> /\ me.phases = <<>> /\ me.release = "no" /\ me.fresh)

\* committer.py, answered
Answer(w) ==
    LET me == worker[w]
        c == me.call
    IN /\ Owns(w) /\ c # None /\ c.reply # None
       /\ Become(w, IF ~c.reply.held \/ c.release # "no" THEN [Idle EXCEPT !.grant = me.grant]
                    ELSE IF me.release # "no" THEN [me EXCEPT !.call = None]
                    ELSE [me EXCEPT !.call = None, !.fresh = c.fresh,
                                    !.seated = @ \/ (me.phases = <<>> /\ Last(c.phases) = "running"),
                                    !.seen = IF c.reply.top > @ THEN c.reply.top ELSE @])

\* A call that has left may still arrive. A new process is another member of Workers.
Crash(w) ==
    LET c == worker[w].call
    IN /\ worker[w] # Idle /\ worker[w].up /\ {v \in Workers : worker[v].up} # {w}
       /\ Become(w, [Idle EXCEPT !.up = FALSE, !.call = IF c # None /\ c.reply = None THEN c ELSE None])

\* Half a lease passes, which ages every confirmation, those on their way included. That matters
\* only to a worker that has lost the actor meanwhile.
Freeze(w) ==
    LET aged(x) == IF x = None THEN x ELSE [x EXCEPT !.fresh = FALSE]
    IN /\ Owns(w) \/ worker[w].grant # None
       /\ server.holder # w
       /\ worker[w].release = "no" /\ worker[w].body = None
       /\ Become(w, [aged(worker[w]) EXCEPT !.call = aged(@), !.grant = aged(@)])

-----------------------------------------------------------------------------

Progress ==
    /\ \/ \E F \in {Facts(log)} : Send(F) \/ \E m \in Messages : Signal(F, m)
       \/ \E t \in server.timers : Fire(t)
       \/ \E w \in Workers :
            \/ Claim(w) \/ Activate(w) \/ Advance(w) \/ Run(w) \/ Record(w, "step")
            \/ Release(w, "idle") \/ (MustFlush(w) /\ Flush(w)) \/ Serve(w) \/ Answer(w)
            \/ ~worker[w].up /\ Broken # "NoReaper" /\ Evict(w)
    /\ UNCHANGED faults

Chance == (\E w \in Workers : Hear(w) \/ Freeze(w)) /\ UNCHANGED faults

Fault ==
    /\ faults < Faults /\ faults' = faults + 1
    /\ \E w \in Workers :
         \/ Crash(w) \/ Resend(w) \/ Record(w, "retry") \/ Release(w, "again")
         \/ worker[w].up /\ Evict(w)
         \/ ~MustFlush(w) /\ Flush(w)

Next == Progress \/ Chance \/ Fault
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress)

-----------------------------------------------------------------------------
(* What is promised. *)

Clears(w) == worker[w].body = None /\ worker'[w].body # None
Begins(w) == worker[w].body # None /\ worker'[w].body # None /\ worker[w].body.at # worker'[w].body.at
Recorded(b) == Logged("step", b.m, b.s)

\* Only the newest lease writes.
OneWriter == [][\A i \in Len(log) + 1 .. Len(log') : log'[i].by \in {0, server.leases}]_state

\* A step with a record is never cleared to start, except by a worker that has lost the actor
\* just after its last confirmation.
NoRerun ==
    [][\A w \in Workers : Clears(w) /\ Recorded(worker'[w].body)
                          => worker[w].lease # server.fence /\ worker[w].fresh]_state

AtMostOnce ==
    [][\A w \in Workers : Begins(w) =>
          LET b == worker[w].body IN Program[b.m][b.s] = "once" => <<b.m, b.s>> \notin began]_state

\* A step's arguments may show any earlier result, and the state that earlier runs left.
CommittedFirst ==
    [][\A b \in began' \ began : /\ \A s \in 1 .. b[2] - 1 : Answered(Facts(log), b[1], s)
                                 /\ \A m \in 1 .. b[1] - 1 : Logged("end", m, 0)]_state

\* Each run starts once, in its turn, and ends once, with one record of each step.
HandledOnce ==
    [][\A i \in Len(log) + 1 .. Len(log') : log'[i].by # 0 =>
          \E f \in {log'[i].f}, before \in {Facts(SubSeq(log', 1, i - 1))} :
              /\ f \notin before /\ f[2] = Current(before)
              /\ f[1] = "end" => NextCall(before, f[2]) = 0]_state

NoLostWakeUp == server.ready = "none" => ~Runnable(log)

\* The owner's steps run only on a seat, and only an actor that has an owner has one.
StepsHaveSeats ==
    \A w \in Workers : Capped /\ worker[w].body # None /\ worker[w].lease = server.fence => server.seat
NoSeatLost == server.seat => server.ready = "held"

\* It also says that an actor with nothing to do comes to cost no worker anything.
Finishes == <>[](server.ready = "none" /\ \A m \in Messages : Logged("end", m, 0))

(* What is not promised. TLC must find a counterexample to each. *)

StepsBeginOnce ==
    [][\A w \in Workers : Begins(w) =>
          LET b == worker[w].body IN <<b.m, b.s>> \in began => Logged("retry", b.m, b.s)]_state

BeginsAfterItsRecord(w, kind) ==
    Begins(w) /\ LET b == worker[w].body IN Program[b.m][b.s] = kind /\ Recorded(b)
NoLateStep == [][\A w \in Workers : ~BeginsAfterItsRecord(w, "step")]_state
NoEffectAfterUnknown == [][\A w \in Workers : ~BeginsAfterItsRecord(w, "once")]_state

-----------------------------------------------------------------------------
(* Programs, which a configuration file cannot spell. *)

OneStep == << <<"step">> >>
TwoMessages == << <<"once">>, <<"step">> >>
TwoSteps == << <<"once", "step">> >>
StepThenWait == << <<"step", "wait">> >>
Everything == << <<"once", "wait">>, <<"step">> >>
=============================================================================
