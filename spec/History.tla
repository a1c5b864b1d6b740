------------------------------- MODULE History -------------------------------
(* Moving to the history store, restoring and deleting: history/, moving.lua  *)
(* and restoring.lua. One partition has an actor and the run "child"; another *)
(* has the run "parent". Each action is one script or one SQL transaction.    *)
(* The movers' lease only saves effort, so it is left out.                    *)
EXTENDS Naturals, Sequences, FiniteSets

CONSTANTS
    Kind,    \* what "child" is: a "child" of the parent, a task with a "given" id, a "message" of
             \* the actor, or "absent"
    Acts,    \* what clients may do
    Budget,  \* how many such acts there are
    Turns,   \* how many turns movers may begin
    Broken

VARIABLES
    redis,
    sql,     \* the rows, and each partition's last turn
    movers,  \* the turns under way; a mover that is frozen just does not act
    loads,   \* the rows that have been read for a restore, each with its stub's token
    reader,  \* what a reader was told by Redis, before it asks SQL
    backup,  \* an earlier value of sql
    spent

vars == <<redis, sql, movers, loads, reader, backup, spent>>

Runs == {"parent", "child"}
Partitions == {"here", "there"}
Home(thing) == IF thing = "parent" THEN "there" ELSE "here"
OrderPage == 1
Range(items) == {items[i] : i \in DOMAIN items}
Min(a, b) == IF a < b THEN a ELSE b
Take(items, n) == SubSeq(items, 1, Min(n, Len(items)))
Drop(items, n) == SubSeq(items, n + 1, Len(items))

\* A life is an incarnation: a thing that is deleted and made anew has the next one.
NoData == [life |-> 0, version |-> 0, running |-> FALSE, adopted |-> FALSE]
\* `held` says that the run's parent is hot.
NoRecord == [is |-> "none", data |-> NoData, filed |-> FALSE, moving |-> 0, held |-> FALSE,
             token |-> 0, deferred |-> <<>>]
Stub(held) == [NoRecord EXCEPT !.is = "stub", !.held = held]
Hot(data, held) == [NoRecord EXCEPT !.is = "hot", !.data = data, !.held = held]
NoActor == [is |-> "none", life |-> 0, cold |-> 0, hot |-> <<>>, filed |-> FALSE]
Idle == [asked |-> FALSE]

Init ==
    LET first == [NoData EXCEPT !.life = 1]
        data == [parent |-> IF Kind = "child" THEN [first EXCEPT !.adopted = TRUE] ELSE NoData,
                 child |-> IF Kind = "absent" THEN NoData ELSE first]
        log == IF Kind \in {"absent", "message"} THEN <<[life |-> 1, n |-> 1]>> ELSE <<>>
    IN /\ redis = [
            run |-> [r \in Runs |-> IF data[r] = NoData THEN NoRecord
                                    ELSE Hot(data[r], r = "child" /\ Kind = "child")],
            actor |-> IF log = <<>> THEN NoActor
                      ELSE [NoActor EXCEPT !.is = "live", !.life = 1, !.hot = log],
            issued |-> [p \in Partitions |-> 0], stored |-> [p \in Partitions |-> 0],
            orders |-> [p \in Partitions |-> <<>>],
            inbound |-> [r \in Runs |-> <<>>],  \* the other partition's outbox; see Outbox.tla
            tokens |-> 0, lives |-> 1,          \* these stand for random numbers
            \* The rest is for the invariants only: what one store that never moved anything would
            \* hold, how many deferred commands are owed, and what has gone wrong.
            truth |-> data, log |-> log, owed |-> 0, faults |-> {}]
       /\ sql = [turn |-> [p \in Partitions |-> 0], row |-> [r \in Runs |-> NoData], stream |-> <<>>]
       /\ movers = {} /\ loads = {} /\ reader = Idle /\ backup = sql /\ spent = 0

Pending(s, thing) == \E order \in Range(s.orders[Home(thing)]) : order.thing = thing
Order(s, thing, life) ==
    [s EXCEPT !.orders[Home(thing)] = Append(@, [thing |-> thing, life |-> life])]
Post(s, r, command) == [s EXCEPT !.inbound[r] = Append(@, command)]
Behind(stored) == \E p \in Partitions : sql.turn[p] < stored[p]
RolledBack == Behind(redis.stored)

------------------------------------------------------------------------------
(* Commands. These operators take the state of Redis and return the next.     *)

Change(s, r, data) == [s EXCEPT !.run[r].data = data, !.run[r].moving = 0, !.truth[r] = data]

Erase(s, r) ==
    LET run == s.run[r]
        gone == [s EXCEPT !.run[r] = NoRecord, !.truth[r] = NoData]
        ordered == IF run.filed THEN Order(gone, r, run.data.life) ELSE gone
    IN IF Kind # "child" THEN ordered
       ELSE IF r = "child" THEN Post(ordered, "parent", "disown")
       ELSE IF run.data.adopted THEN Post(ordered, "child", "erase") ELSE ordered

\* Carries out a command for a run that is hot, or is taken not to exist.
CarryOut(s, r, command) ==
    LET data == s.run[r].data
        new == [NoData EXCEPT !.life = s.lives + 1]
        fault(name) == IF s.truth[r] = NoData THEN {} ELSE {name}
    IN IF s.run[r].is = "hot"
       THEN CASE command = "resume" ->
                    Change(s, r, [data EXCEPT !.version = @ + 1, !.running = (r = "parent")])
              [] command = "disown" -> Change(s, r, [data EXCEPT !.adopted = FALSE])
              [] command = "erase" -> Erase(s, r)
              [] OTHER -> s
       ELSE IF command = "send"
       THEN [s EXCEPT !.run[r] = Hot(new, Kind = "child"), !.truth[r] = new, !.lives = @ + 1,
                      !.faults = @ \cup fault("started twice")]
       ELSE [s EXCEPT !.faults = @ \cup fault("no such run")]

RECURSIVE CarryOutAll(_, _, _)
CarryOutAll(s, r, commands) ==
    IF commands = <<>> THEN s
    ELSE CarryOutAll(CarryOut([s EXCEPT !.owed = @ - 1], r, Head(commands)), r, Tail(commands))

Defer(s, r, command) ==
    [s EXCEPT !.run[r].is = "stub", !.run[r].deferred = Append(@, command), !.owed = @ + 1,
              !.run[r].token = IF @ = 0 THEN s.tokens + 1 ELSE @,
              !.tokens = IF s.run[r].token = 0 THEN @ + 1 ELSE @]

\* let_go and keep are never deferred. A stub stays while commands wait in it.
LetGo(s, r) ==
    IF s.run[r].is = "stub" /\ (s.run[r].deferred = <<>> \/ Broken = "LetGoDropsDeferred")
    THEN [s EXCEPT !.run[r] = NoRecord] ELSE [s EXCEPT !.run[r].held = FALSE]

\* A stub for an erased run would let its row, which is still there, be restored.
Keep(s, r) ==
    IF s.run[r].is # "none" THEN [s EXCEPT !.run[r].held = TRUE]
    ELSE IF Pending(s, r) /\ Broken # "KeepIgnoresOrders" THEN s
    ELSE [s EXCEPT !.run[r] = Stub(TRUE)]

Receive(s, r, command) ==
    LET erased == Pending(s, r) /\ Broken # "CommandIgnoresOrders"
        mayBeCold == command # "send" /\ ~erased /\ Broken # "NoRecordMeansNoRun"
    IN IF command = "let_go" THEN LetGo(s, r)
       ELSE IF command = "keep" THEN Keep(s, r)
       ELSE IF s.run[r].is = "stub" \/ (s.run[r].is = "none" /\ mayBeCold) THEN Defer(s, r, command)
       ELSE CarryOut(s, r, command)

------------------------------------------------------------------------------
(* Clients, workers and relays.                                               *)

Spend(act) == act \in Acts /\ spent < Budget /\ spent' = spent + 1

Command(r, command) ==
    /\ Spend(command) /\ (r = "parent" => Kind = "child")
    /\ redis' = Receive(redis, r, command)

AppendEntry ==
    LET life == IF redis.actor.is = "none" THEN redis.lives + 1 ELSE redis.actor.life
        entry == [life |-> life, n |-> Len(redis.log) + 1]
    IN /\ Spend("append") /\ redis.actor.is # "deleting"
       /\ redis' = [redis EXCEPT !.actor.is = "live", !.actor.life = life, !.lives = life,
                                 !.actor.hot = Append(@, entry), !.log = Append(@, entry)]

\* An actor stays `deleting` until its rows are gone. A task's actor goes at once. Redis knows
\* nothing of a cold message, which has to be restored before it is erased.
DeleteActor(task) ==
    LET actor == redis.actor
        left == IF actor.filed /\ ~task THEN [NoActor EXCEPT !.is = "deleting"] ELSE NoActor
        purged == IF redis.run["child"].is = "hot" THEN Erase(redis, "child") ELSE redis
        gone == [purged EXCEPT !.actor = left, !.log = <<>>]
    IN /\ Spend("delete") /\ actor.is = "live" /\ (task => Kind = "absent")
       /\ redis' = IF actor.filed THEN Order(gone, "actor", actor.life) ELSE gone

\* erase_filed, for a row that a turn has found. "look" is a command that does nothing.
EraseFiled ==
    /\ Kind = "message" /\ redis.actor.is = "deleting" /\ sql.row["child"] # NoData
    /\ redis.run["child"].deferred = <<>> /\ ~Pending(redis, "child") /\ UNCHANGED spent
    /\ redis' = Defer(redis, "child", "look")

\* A resumed parent calls its child again, and ends.
ParentSends ==
    LET data == redis.run["parent"].data
    IN /\ data.running /\ UNCHANGED spent
       /\ redis' = Post(Change(redis, "parent", [data EXCEPT !.running = FALSE, !.adopted = TRUE]),
                        "child", "send")

Relay(r) ==
    /\ redis.inbound[r] # <<>> /\ UNCHANGED spent
    /\ \E i \in IF Broken = "UnorderedOutbox" THEN DOMAIN redis.inbound[r] ELSE {1} :
        redis' = Receive([redis EXCEPT !.inbound[r] = Take(@, i - 1) \o Drop(@, i)],
                         r, redis.inbound[r][i])

Work ==
    /\ \/ \E r \in Runs : Relay(r) \/ \E command \in {"send", "resume", "erase"} : Command(r, command)
       \/ AppendEntry \/ EraseFiled \/ ParentSends \/ \E task \in BOOLEAN : DeleteActor(task)
    /\ UNCHANGED <<sql, movers, loads, backup>>

------------------------------------------------------------------------------
(* Turns. A client's delete takes turns as any mover does.                    *)

\* begin_turn. It may take a finished run, and any prefix of the stream.
Begin(p) ==
    LET n == redis.issued[p] + 1
        orders == Take(redis.orders[p], IF Kind = "message" THEN 2 ELSE OrderPage)
        mayMove == orders = redis.orders[p] \/ Broken = "MoveBeforeOrders"
        finished == {r \in Runs : Home(r) = p /\ redis.run[r].is = "hot" /\ ~redis.run[r].data.running}
        actor == redis.actor
        files == Broken # "FiledAtEnd"
    IN \E runs \in SUBSET finished, count \in 0 .. (IF p = "here" THEN Len(actor.hot) ELSE 0) :
        /\ Cardinality(movers) < 2 /\ redis.issued["here"] + redis.issued["there"] < Turns
        /\ IF runs = {} /\ count = 0 THEN orders # <<>> ELSE mayMove
        \* A message's record moves with its entry, or after it.
        /\ Kind = "message" /\ runs # {} => actor.cold + count > 0
        /\ movers' = movers \cup {[
            p |-> p, n |-> n, written |-> FALSE, stored |-> redis.stored[p], orders |-> orders,
            rows |-> [r \in runs |-> redis.run[r].data],
            life |-> actor.life, cold |-> actor.cold, entries |-> Take(actor.hot, count)]}
        /\ redis' = [redis EXCEPT
            !.issued[p] = n, !.actor.filed = @ \/ (count > 0 /\ files),
            !.run = [r \in Runs |-> IF r \in runs THEN [@[r] EXCEPT !.filed = @ \/ files, !.moving = n]
                                    ELSE @[r]]]
        /\ UNCHANGED sql

\* The orders that a turn gets done. An actor's waits until its message's row is gone.
Done(m) ==
    LET waits == /\ Kind = "message" /\ sql.row["child"] # NoData /\ Broken # "ActorGoesFirst"
                 /\ \A order \in Range(m.orders) : order.thing # "child"
    IN SelectSeq(m.orders, LAMBDA order : ~(waits /\ order.thing = "actor"))

Deleted(db, m) ==
    LET things == {order.thing : order \in Range(Done(m))}
        goes(r) == r \in things
    IN [db EXCEPT !.row = [r \in Runs |-> IF goes(r) THEN NoData ELSE @[r]],
                  !.stream = IF "actor" \in things THEN <<>> ELSE @]

Inserted(db, m) ==
    [db EXCEPT !.row = [r \in Runs |-> IF r \in DOMAIN m.rows THEN m.rows[r] ELSE @[r]],
               !.stream = IF m.entries = <<>> THEN @ ELSE Take(@, m.cold) \o m.entries]

\* The transaction. A mover that is refused does no more.
Write(m) ==
    LET done == IF Broken = "OrdersLast" THEN Deleted(Inserted(sql, m), m)
                ELSE Inserted(Deleted(sql, m), m)
    IN /\ ~m.written
       /\ sql.turn[m.p] < m.n \/ Broken = "NoTurnFence"
       /\ sql.turn[m.p] >= m.stored \/ Broken = "WriteIgnoresRollback"
       /\ sql' = [done EXCEPT !.turn[m.p] = IF m.n > @ THEN m.n ELSE @]
       /\ movers' = (movers \ {m}) \cup {[m EXCEPT !.written = TRUE, !.orders = Done(m)]}
       /\ UNCHANGED redis

Trimmed(s, m) ==
    LET count == IF Broken = "TrimAll" THEN Len(s.actor.hot) ELSE Len(m.entries)
    IN IF /\ m.entries # <<>> /\ s.actor.is = "live"
          /\ s.actor.life = m.life \/ Broken = "TrimIgnoresIncarnation"
          /\ s.actor.cold = m.cold
       THEN [s EXCEPT !.actor.cold = m.cold + count, !.actor.hot = Drop(@, count)] ELSE s

\* A turn has at most one run, since a partition has.
Replaced(s, m) ==
    LET r == IF m.p = "here" THEN "child" ELSE "parent"
        run == s.run[r]
        stays == (Kind = "given" \/ run.held) /\ Broken # "NoStub"
        left == [s EXCEPT !.run[r] = IF stays THEN Stub(run.held) ELSE NoRecord]
    IN IF r \in DOMAIN m.rows /\ run.is = "hot" /\ (run.moving = m.n \/ Broken = "NoMovingCheck")
       THEN IF run.data.adopted THEN Post(left, "child", "let_go") ELSE left
       ELSE s

\* end_turn
End(m) ==
    LET noted == [redis EXCEPT
            !.stored[m.p] = IF m.n > @ \/ Broken = "StoredGoesBack" THEN m.n ELSE @,
            !.orders[m.p] = IF Broken = "OrdersByCount" THEN Drop(@, Len(m.orders))
                            ELSE SelectSeq(@, LAMBDA order : order \notin Range(m.orders))]
        freed == IF noted.actor.is = "deleting" /\ ~Pending(noted, "actor")
                 THEN [noted EXCEPT !.actor = NoActor] ELSE noted
    IN /\ m.written \/ Broken = "TrimBeforeWrite"
       /\ redis' = IF m.n = redis.issued[m.p] \/ Broken = "AnyTurnTrims"
                   THEN Replaced(Trimmed(freed, m), m) ELSE freed
       /\ movers' = movers \ {m} /\ UNCHANGED sql

\* Death differs from a freeze without end only in making room for another mover.
Die(m) == Cardinality(movers) = 2 /\ movers' = movers \ {m} /\ UNCHANGED <<redis, sql>>

Move ==
    /\ (\E p \in Partitions : Begin(p)) \/ \E m \in movers : Write(m) \/ End(m) \/ Die(m)
    /\ UNCHANGED <<loads, backup, spent>>

------------------------------------------------------------------------------
(* Restoring.                                                                 *)

\* A process reads the token and then the row. That is one action here, because a token that is
\* still good at the restore was the stub's all along.
Load(r) ==
    /\ redis.run[r].deferred # <<>> /\ (~RolledBack \/ Broken = "LoadIgnoresRollback")
    /\ loads' = loads \cup {[r |-> r, token |-> redis.run[r].token, row |-> sql.row[r]]}
    /\ Cardinality(loads') <= 2 /\ UNCHANGED redis

\* A message whose actor is being deleted is erased as soon as it is back.
Restored(load) ==
    LET r == load.r
        stub == redis.run[r]
        row == load.row
        record == [Hot(row, stub.held /\ Broken # "RestoreForgetsHeld")
                   EXCEPT !.filed = (Broken # "RestoreForgetsFiled")]
        fault == IF row \in {NoData, redis.truth[r]} THEN {}
                 ELSE IF row.life = redis.truth[r].life THEN {"stale"} ELSE {"resurrected"}
        back == [redis EXCEPT !.run[r] = IF row = NoData THEN NoRecord ELSE record,
                              !.faults = @ \cup fault]
        kept == IF row.adopted /\ Broken # "NoKeep" THEN Post(back, "child", "keep") ELSE back
        doomed == Kind = "message" /\ row # NoData /\ redis.actor.is = "deleting"
    IN CarryOutAll(IF doomed THEN Erase(kept, r) ELSE kept, r, stub.deferred)

\* restore. The load may stay, since a second process may have read the same.
Restore(load) ==
    LET stub == redis.run[load.r]
    IN /\ redis' = IF stub.is = "stub" /\ (stub.token = load.token \/ Broken = "NoToken")
                   THEN Restored(load) ELSE redis
       /\ loads' \in {loads, loads \ {load}}

Restoring ==
    /\ (\E r \in Runs : Load(r)) \/ \E load \in loads : Restore(load)
    /\ UNCHANGED <<sql, movers, backup, spent>>

------------------------------------------------------------------------------
(* An operator who puts back an old copy of the database, and a reader.       *)

Operate ==
    /\ \/ "rollback" \in Acts /\ backup' = sql /\ UNCHANGED <<sql, spent>>
       \/ Spend("rollback") /\ sql # backup /\ sql' = backup /\ UNCHANGED backup
    /\ UNCHANGED <<redis, movers, loads>>

\* What is right to say of the child now.
Right == {redis.truth["child"]}

\* The reader's second act, asking SQL, changes nothing. ReadsAreTrue tries it in every later state.
Ask ==
    /\ "read" \in Acts /\ ~reader.asked
    /\ reader' = [asked |-> TRUE, hot |-> redis.run["child"].data, actor |-> redis.actor,
                  erased |-> Pending(redis, "child") /\ Broken # "ReaderIgnoresOrders",
                  stored |-> IF "rollback" \in Acts THEN redis.stored ELSE [p \in Partitions |-> 0],
                  right |-> Right, log |-> redis.log]
    /\ UNCHANGED <<redis, sql, movers, loads, backup, spent>>

\* Whatever is right at some moment of a read is a right answer to it. One script may erase a run
\* and make it anew, and there is a moment between the two.
Observe ==
    LET between == IF redis'.truth["child"].life # redis.truth["child"].life THEN {NoData} ELSE {}
    IN reader' = IF reader.asked THEN [reader EXCEPT !.right = @ \cup Right' \cup between] ELSE reader

Next == Ask \/ ((Work \/ Move \/ Restoring \/ Operate) /\ Observe)
Spec == Init /\ [][Next]_vars

------------------------------------------------------------------------------
(* The invariants.                                                            *)

\* A database that was rolled back has lost data, and so must stay refused.
Refused == "rollback" \in Acts /\ RolledBack

NothingLost ==
    /\ "stale" \notin redis.faults
    /\ redis.owed = Len(redis.run["parent"].deferred) + Len(redis.run["child"].deferred)
    /\ \/ Refused
       \/ /\ Take(sql.stream, redis.actor.cold) \o redis.actor.hot = redis.log
          /\ \A r \in Runs : redis.truth[r] # NoData =>
                IF redis.run[r].is = "hot" THEN redis.run[r].data = redis.truth[r]
                ELSE sql.row[r] = redis.truth[r] /\ ~Pending(redis, r)

ReadsAreTrue ==
    /\ "no such run" \notin redis.faults
    /\ reader.asked /\ (~Behind(reader.stored) \/ Broken = "ReaderIgnoresRollback") =>
        LET actor == reader.actor
            own == SelectSeq(sql.stream,
                       LAMBDA entry : entry.life = actor.life \/ Broken = "ReaderIgnoresIncarnation")
            prefix == IF Broken = "ReaderIgnoresMark" THEN own ELSE Take(own, actor.cold)
            run == IF reader.hot # NoData \/ reader.erased THEN reader.hot ELSE sql.row["child"]
        IN /\ run \in reader.right
           \* A reader that misses rows asks Redis again, which must then have other news.
           /\ IF Len(prefix) < actor.cold THEN redis.actor.life # actor.life
              ELSE prefix \o actor.hot = reader.log

StartedOnce == "started twice" \notin redis.faults

\* A delete returns when its order is no longer pending, or at once if it made none.
DeletedForGood ==
    LET ordered(thing, life) == [thing |-> thing, life |-> life] \in Range(redis.orders[Home(thing)])
    IN /\ "resurrected" \notin redis.faults
       /\ Kind = "message" /\ redis.actor.is = "none" => redis.truth["child"] = NoData
       /\ \/ Refused
          \/ /\ \A entry \in Range(sql.stream) :
                    entry.life = redis.actor.life \/ ordered("actor", entry.life)
             /\ \A r \in Runs : LET life == sql.row[r].life IN
                    life \in {0, redis.truth[r].life} \/ ordered(r, life)
=============================================================================
