------------------------------- MODULE Outbox -------------------------------
(* Commands from one partition to another: outbox.lua and store/outbox.py.   *)
(* The relay's lease can lapse at any moment, so it is left out, and any     *)
(* number of relays may be at work at once.                                  *)
EXTENDS Naturals, Sequences

CONSTANTS Relays, Commands, Page, Crashes, Broken

VARIABLES
    sent,       \* how many commands have been committed; each is its own number
    outbox,
    received,   \* the destination's last number
    delivered,  \* the commands that it has carried out
    relay,      \* for each relay: whether it is awake, the rest of its page, and the page's end
    crashes

vars == <<sent, outbox, received, delivered, relay, crashes>>
Asleep == [awake |-> FALSE, page |-> <<>>, through |-> 0]
After(commands, n) == SelectSeq(commands, LAMBDA command : command > n)

Init ==
    /\ sent = 0 /\ outbox = <<>> /\ received = 0 /\ delivered = <<>>
    /\ relay = [r \in Relays |-> Asleep] /\ crashes = 0

\* commands.lua, post_commands, in the sender's commit. The reply wakes the sender's own relay.
Post(r) ==
    /\ sent < Commands /\ sent' = sent + 1 /\ outbox' = Append(outbox, sent + 1)
    /\ relay' = [relay EXCEPT ![r].awake = TRUE]
    /\ UNCHANGED <<received, delivered, crashes>>

\* reads.poll: every worker's poll notices commands that were left behind.
Poll(r) ==
    /\ outbox # <<>> /\ Broken # "PollIgnoresOutbox"
    /\ relay' = [relay EXCEPT ![r].awake = TRUE]
    /\ UNCHANGED <<sent, outbox, received, delivered, crashes>>

\* writes.outbox and reads.outbox: remove the page that was delivered, and read the next.
Fetch(r) ==
    LET rest == After(outbox, relay[r].through)
        size == IF Len(rest) < Page THEN Len(rest) ELSE Page
    IN /\ relay[r].awake /\ relay[r].page = <<>>
       /\ outbox' = IF Broken = "RemoveAtFetch" THEN SubSeq(rest, size + 1, Len(rest)) ELSE rest
       /\ relay' = [relay EXCEPT ![r] = IF size = 0 THEN Asleep
                       ELSE [awake |-> TRUE, page |-> SubSeq(rest, 1, size), through |-> rest[size]]]
       /\ UNCHANGED <<sent, received, delivered, crashes>>

\* writes.accept
Accept(r) ==
    /\ relay[r].page # <<>>
    /\ LET command == Head(relay[r].page)
       IN IF command <= received /\ Broken # "NoCommandNumbers"
          THEN UNCHANGED <<received, delivered>>
          ELSE received' = command /\ delivered' = Append(delivered, command)
    /\ relay' = [relay EXCEPT ![r].page = Tail(@)]
    /\ UNCHANGED <<sent, outbox, crashes>>

Crash(r) ==
    /\ crashes < Crashes /\ crashes' = crashes + 1 /\ relay' = [relay EXCEPT ![r] = Asleep]
    /\ UNCHANGED <<sent, outbox, received, delivered>>

Progress == \E r \in Relays : Post(r) \/ Poll(r) \/ Fetch(r) \/ Accept(r)
Spec == Init /\ [][Progress \/ \E r \in Relays : Crash(r)]_vars /\ WF_vars(Progress)

OnceAndInOrder == \A i \in DOMAIN delivered : delivered[i] = i
NothingLost == \A n \in Len(delivered) + 1 .. sent : \E i \in DOMAIN outbox : outbox[i] = n
AllArrive == <>[](Len(delivered) = Commands /\ outbox = <<>>)
=============================================================================
