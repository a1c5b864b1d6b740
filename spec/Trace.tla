------------------------------- MODULE Trace -------------------------------
(* Checks that traces of real workers are behaviours of Actor. A trace has,  *)
(* in the server's order, every operation on one actor, what it left in the  *)
(* actor's keys, and the first instruction of every step. What a worker did  *)
(* in between is not recorded: TLC has to find actions that explain it.      *)
(* tests/verification/model writes Recorded.tla, which defines Traces.       *)
EXTENDS Actor, Recorded, TLC

VARIABLES trace, matched

ASSUME \A t \in DOMAIN Traces : TLCSet(t, 0)

Event == Traces[trace][matched + 1]

\* In the model a reply brings all that is new. A real one may leave that to notifications that it
\* overtakes, so the next commit may have seen less. That matters only to a release of an idle actor.
Carries(c, e) ==
    /\ c # None /\ IF e.release = "idle" THEN c.seen = e.seen ELSE c.seen >= e.seen
    /\ c.lease = e.lease /\ c.release = e.release /\ c.phases = e.phases
    /\ [i \in DOMAIN c.entries |-> c.entries[i].f] = e.entries

\* A worker's own actions touch nothing shared, so they are put off until its next event needs
\* them. That only narrows the search: whatever is found is a behaviour of Actor.
Unseen(e) ==
    LET w == e.w
        works == Activate(w) \/ Hear(w) \/ Advance(w) \/ Answer(w)
                 \/ Record(w, "step") \/ Record(w, "retry")
    IN CASE e.op = "body" -> works
         [] e.op = "claim" -> Activate(w)
         [] e.op = "commit" /\ ~e.resent ->
                /\ worker[w].call # None => worker[w].call.reply # None
                /\ \/ works
                   \/ LET n == Len(worker[w].phases) IN n < Len(e.phases) /\ Tell(w, e.phases[n + 1])
                   \/ e.release # "no" /\ Release(w, e.release)
                   \/ Flush(w) /\ Carries(worker'[w].call, e)
         [] OTHER -> FALSE

Seen(e) ==
    CASE e.op = "message"  -> Send(Facts(log))
      [] e.op = "signal"   -> Signal(Facts(log), e.m)
      [] e.op = "fired"    -> Fire(<<e.m, e.s>>)
      [] e.op = "claim"    -> Claim(e.w)
      [] e.op = "evict"    -> Evict(e.w)
      [] e.op = "commit"   -> /\ Carries(worker[e.w].call, e)
                              /\ IF e.resent THEN Resend(e.w) ELSE Serve(e.w)
      [] e.op = "body"     -> Run(e.w) /\ worker[e.w].body.m = e.m /\ worker[e.w].body.s = e.s
      [] e.op = "result"   -> Logged("end", e.m, 0) /\ UNCHANGED state

Leaves(e) ==
    /\ [i \in 1 .. Len(log') - Len(log) |-> log'[Len(log) + i].f] = e.appended
    /\ "keys" \in DOMAIN e =>
          e.keys = [ready |-> server'.ready, fence |-> server'.fence, seat |-> server'.seat,
                    active |-> Active(Facts(log'))]

TraceInit == Init /\ trace \in DOMAIN Traces /\ matched = 0

TraceNext ==
    /\ matched < Len(Traces[trace]) /\ UNCHANGED <<trace, faults>>
    /\ \/ Seen(Event) /\ Leaves(Event) /\ matched' = matched + 1
       \/ Unseen(Event) /\ UNCHANGED matched

\* Always true. It prints how far each trace has been explained.
Report ==
    matched > TLCGet(trace) => TLCSet(trace, matched) /\ PrintT(<<"matched", trace, matched>>)
=============================================================================
