-------------------------------- MODULE Caps --------------------------------
(* The seats of one project's cap, over two partitions: caps.lua, and its    *)
(* callers in shares.lua. Commands arrive once and in order, as Outbox.tla   *)
(* shows. Actor.tla shows that an actor runs steps only while it has a seat. *)
EXTENDS Naturals, Sequences

CONSTANTS Cap, Runs, Faults, Broken

VARIABLES
    home,     \* the seats that are `out`, and the partitions' `wants`
    part,     \* each partition's actors, in `line` and `seated`, and its counts
    up,       \* for each partition, its commands to the home
    down,     \* and the home's grants to it
    left,     \* how many runs have yet to arrive or wake
    faults

vars == <<home, part, up, down, left, faults>>
Partitions == {1, 2}
Home == 1
Min(a, b) == IF a < b THEN a ELSE b

\* A line is `shut` while its project is out of the queue's turns.
Empty == [line |-> 0, shut |-> FALSE, seated |-> 0, asked |-> 0, spare |-> 0]
AtRest ==
    /\ home = [out |-> 0, wants |-> <<>>] /\ part = [p \in Partitions |-> Empty]
    /\ up = [p \in Partitions |-> <<>>] /\ down = [p \in Partitions |-> <<>>]
Init == AtRest /\ left = Runs /\ faults = 0

Returned(n) == IF n = 0 THEN <<>> ELSE << [op |-> "returned", n |-> n] >>
Wanted(n) == IF n = 0 THEN <<>> ELSE << [op |-> "wanted", n |-> n] >>
Become(p, next, commands) ==
    part' = [part EXCEPT ![p] = next] /\ up' = [up EXCEPT ![p] = @ \o commands]

\* take_capped_seat
Lends(p) == (p = Home \/ Broken = "AnyPartitionLends") /\ home.wants = <<>>
HasSeat(p) ==
    \/ part[p].spare > 0
    \/ Lends(p) /\ (IF p = Home THEN home.out ELSE part[p].seated) < Cap
Seated(p) == [part[p] EXCEPT !.seated = @ + 1, !.spare = IF @ > 0 THEN @ - 1 ELSE 0]
Lend(p) == home' = IF part[p].spare > 0 THEN home ELSE [home EXCEPT !.out = @ + 1]

\* ask_for_seats
Asks(p, n) == IF part[p].asked > 0 THEN 0 ELSE Min(n, Cap)

\* lines.lua, join_line
Arrive(p) ==
    /\ left > 0 /\ left' = left - 1 /\ Become(p, [part[p] EXCEPT !.line = @ + 1], <<>>)
    /\ UNCHANGED <<home, down>>

\* effects.lua, phase: a run that has an owner goes on. With no seat, it is an arrival.
Wake(p) ==
    left > 0 /\ left' = left - 1 /\ HasSeat(p) /\ Lend(p) /\ Become(p, Seated(p), <<>>) /\ UNCHANGED down

\* admit_by_shares
Admit(p) ==
    /\ part[p].line > 0 /\ ~part[p].shut /\ UNCHANGED <<down, left>>
    /\ IF HasSeat(p)
       THEN LET next == [Seated(p) EXCEPT !.line = @ - 1]
                back == IF next.line = 0 THEN next.spare ELSE 0
            IN Lend(p) /\ Become(p, [next EXCEPT !.spare = @ - back], Returned(back))
       ELSE LET n == Asks(p, part[p].line)
            IN Become(p, [part[p] EXCEPT !.shut = TRUE, !.asked = @ + n], Wanted(n)) /\ UNCHANGED home

\* vacate: its run ends or waits, or its worker is evicted.
Vacate(p) ==
    /\ part[p].seated > 0 /\ Become(p, [part[p] EXCEPT !.seated = @ - 1], Returned(1))
    /\ UNCHANGED <<home, down, left>>

\* lines.lua, leave_line: a run is cancelled or deleted before its turn.
Leave(p) ==
    /\ part[p].line > 0 /\ UNCHANGED <<home, down, left>>
    /\ Become(p, [part[p] EXCEPT !.line = @ - 1, !.shut = @ /\ part[p].line > 1], <<>>)

\* offer_spare_seats. Its timer may fire at any moment, which is a fault while a line has actors.
Offer(p) ==
    LET spare == part[p].spare
        n == Asks(p, spare)
        next == [part[p] EXCEPT !.spare = IF Broken = "OfferKeepsSpare" THEN @ ELSE 0, !.asked = @ + n]
    IN /\ spare > 0 /\ Broken # "NoSpareTimer" /\ Become(p, next, Returned(spare) \o Wanted(n))
       /\ UNCHANGED <<home, down, left>>

\* grant_seats
RECURSIVE Granted(_, _)
Granted(h, to) ==
    IF h.wants = <<>> \/ h.out >= Cap THEN [home |-> h, to |-> to]
    ELSE LET w == Head(h.wants)
             rest == IF w.n > 1 THEN Append(Tail(h.wants), [w EXCEPT !.n = @ - 1]) ELSE Tail(h.wants)
         IN Granted([out |-> h.out + 1, wants |-> rest], [to EXCEPT ![w.p] = @ + 1])

\* seats_wanted and seats_returned
Hear(p) ==
    /\ up[p] # <<>> /\ up' = [up EXCEPT ![p] = Tail(@)] /\ UNCHANGED <<part, left>>
    /\ LET c == Head(up[p])
           none == [q \in Partitions |-> 0]
           heard == IF c.op = "wanted" THEN [home EXCEPT !.wants = Append(@, [p |-> p, n |-> c.n])]
                    ELSE [home EXCEPT !.out = IF @ > c.n THEN @ - c.n ELSE 0]
           g == IF c.op = "returned" /\ Broken = "ReturnGrantsNothing" THEN [home |-> heard, to |-> none]
                ELSE Granted(heard, none)
       IN /\ home' = g.home
          /\ down' = [q \in Partitions |-> IF g.to[q] = 0 THEN down[q] ELSE Append(down[q], g.to[q])]

\* seats_granted
Receive(p) ==
    /\ down[p] # <<>> /\ down' = [down EXCEPT ![p] = Tail(@)] /\ UNCHANGED <<home, left>>
    /\ LET n == Head(down[p])
           next == [part[p] EXCEPT !.asked = @ - n, !.spare = @ + n, !.shut = @ /\ Broken = "LineStaysShut"]
       IN IF next.line > 0 THEN Become(p, next, <<>>)
          ELSE Become(p, [next EXCEPT !.spare = 0],
                      IF Broken = "LateGrantIsDropped" THEN <<>> ELSE Returned(next.spare))

Progress ==
    /\ \E p \in Partitions :
         \/ Arrive(p) \/ Wake(p) \/ Admit(p) \/ Vacate(p) \/ Hear(p) \/ Receive(p)
         \/ part[p].line = 0 /\ Offer(p)
    /\ UNCHANGED faults

Fault == faults < Faults /\ faults' = faults + 1 /\ \E p \in Partitions : Leave(p) \/ Offer(p)

Spec == Init /\ [][Progress \/ Fault]_vars /\ WF_vars(Progress)

-----------------------------------------------------------------------------
(* What is promised. *)

RECURSIVE Sum(_)
Sum(s) == IF s = <<>> THEN 0 ELSE Head(s) + Sum(Tail(s))
Accounted(p) ==
    part[p].seated + part[p].spare + Sum(down[p])
    + Sum([i \in DOMAIN up[p] |-> IF up[p][i].op = "returned" THEN up[p][i].n ELSE 0])

WithinCap == part[1].seated + part[2].seated <= Cap
SeatsAddUp == home.out = Accounted(1) + Accounted(2)

\* Every run has had its turn, and nothing is left in the hash `caps`.
AllAreSeated == <>[](left = 0 /\ AtRest)
=============================================================================
