"""The event loop of one client process: sends each request when it is due, and stamps what comes back."""

import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from sweeps.client.connection import REFUSED, Exchange
from sweeps.client.phase import Phase, Shard
from sweeps.client.pool import Pool
from sweeps.client.progress import Tick
from sweeps.client.records import Recording
from sweeps.client.stream import Reply, masked
from sweeps.client.target import Target
from sweeps.traffic.request_spec import RequestSpec

MS, S = 10**6, 10**9
TICK_NS = 100 * MS
LONGEST_POLL_NS = 20 * MS  # short enough that oversleeping shows when the process was not running
STALL_NS = 5 * MS
OPEN_LOOP_LOOKAHEAD = 256
SPARE_CONNECTIONS = 64
MAX_PREPARED_BYTES = 2**28  # of requests built ahead, over all client processes

Opening = Callable[[int], list[RequestSpec]]
"""The first requests of the session with that number."""


@dataclass(slots=True)
class _Session:
    server: int
    """All its requests go through one router, which may remember where their prefix lies."""
    unfinished: int = 0
    """Its requests that are due or in flight."""
    out_of_time: bool = False


@dataclass(slots=True)
class _Turn:
    session: _Session
    ask: RequestSpec
    due_ns: int = 0
    free_ns: int = 0


class Driver:
    def __init__(
        self,
        phase: Phase,
        shard: Shard,
        target: Target,
        pool: Pool,
        opening: Opening,
        origin_ns: int,
        tick: Tick,
    ) -> None:
        self._phase, self._shard, self._target, self._pool, self._opening = phase, shard, target, pool, opening
        self._recording = Recording(origin_ns)
        self._report = tick
        self._open_loop = phase.arrivals_s is not None
        self._users = len(shard.users(phase)) or math.inf
        self._cap = self._users if self._open_loop else math.inf  # a user's session may have several in flight
        self._numbers, self._unclaimed = shard.sessions(phase), shard.session_count(phase)
        self._lookahead = OPEN_LOOP_LOOKAHEAD if self._open_loop else len(shard.users(phase))
        self._prepared: deque[tuple[int, list[RequestSpec]]] = deque()
        self._room_bytes = MAX_PREPARED_BYTES // shard.count
        self._sessions_at = [0] * len(target.urls)
        self._next_server = shard.index
        self._due: list[tuple[int, int, _Turn | None]] = []
        """A heap by time. None stands for the next new session."""
        self._order = itertools.count()
        self._in_flight: dict[Exchange, _Turn] = {}
        self._ended: deque[tuple[Exchange, _Turn]] = deque()
        self._next_round_ns = self._slot_freed_ns = self._start_ns = self._stop_ns = self._next_expiry_ns = 0

    def get_ready(self) -> None:
        """Request bytes and connections, before the clock starts."""
        while self._prepare_ahead():
            if len(self._prepared) % 64 == 0:
                self._tick()
        spare = min(SPARE_CONNECTIONS, self._cap) if self._open_loop else self._users
        self._pool.connect_ahead(int(min(spare, self._unclaimed)), self._tick)

    def run(self, start_ns: int) -> Recording:
        """Requests that are in flight, or overdue, at the time limit end as failures."""
        phase, cpu_s = self._phase, time.process_time()
        self._start_ns, self._stop_ns = start_ns, start_ns + int((phase.duration_s or 1e9) * S)
        deadline_ns, tick_ns = start_ns + int((phase.schedule_s + phase.timeout_s) * S), 0
        if self._open_loop:
            self._schedule_arrival()
        else:
            for user in self._shard.users(phase):
                self._claim_session(start_ns + int(phase.ramp_s * S * user / (phase.users or 1)))

        now = awake_ns = time.time_ns()
        while self._due or self._in_flight or self._ended:
            if now >= deadline_ns:
                self._abandon(now)
                break
            self._send_due(now)
            if now >= tick_ns:
                self._housekeep(now)
                tick_ns = now + TICK_NS
            # Parsing and prompt building come after sending, a little at a time, so that no read waits for long.
            busy = self._record_some() | self._prepare_ahead()
            can_send = self._due and len(self._in_flight) < self._cap
            wake_ns = min(tick_ns, deadline_ns, self._due[0][0] if can_send else tick_ns)
            now = awake_ns = self._read_until(0 if busy else wake_ns, awake_ns)

        recording, elapsed_ns = self._recording, max(1, time.time_ns() - start_ns)
        recording.cpu_share = (time.process_time() - cpu_s) * S / elapsed_ns
        recording.stalled_share = sum(end_s - start_s for start_s, end_s in recording.pauses) * S / elapsed_ns
        return recording

    def _read_until(self, wake_ns: int, awake_ns: int) -> int:
        """Reads until then, or until a request ends, and returns the time. The loop runs once per batch of tokens."""
        pollers, connections, clock, ended = self._pool.pollers, self._pool.connections, time.time_ns, self._ended
        poll, units_per_ms = pollers.prompt.poll, pollers.units_per_s / 1000
        while True:
            before = clock()
            round_ns = self._next_round_ns if pollers.count_in_rounds else before + LONGEST_POLL_NS
            wait_ns = max(0, min(wake_ns, round_ns) - before)
            if wait_ns >= MS or 0 < wait_ns < wake_ns - before - MS:
                ready = poll((max(1, wait_ns // MS) - 0.5) * units_per_ms)  # it rounds up to whole milliseconds
            else:
                ready = poll(0)
                if not ready and wait_ns:  # a send is due sooner than poll can wait
                    time.sleep(min(wait_ns, 0.2 * MS) / S)
            now = clock()
            if (pause_ns := before - awake_ns + max(0, now - before - wait_ns)) > STALL_NS:
                self._recording.add_pause(now - pause_ns, now)
            awake_ns = now
            if pollers.count_in_rounds and now >= self._next_round_ns - MS // 2:
                ready += pollers.in_rounds.poll(0)
                self._next_round_ns = now + pollers.round_ns
            for descriptor, events in ready:
                connection = connections[descriptor]
                if exchange := connection.on_event(events):
                    self._recording.kernel_stamps &= not connection.unstamped
                    self._pool.release(connection, exchange)
                    self._on_end(exchange)
            if ended or now >= wake_ns:
                return now

    def _tick(self) -> None:
        self._report(self._recording.progress(len(self._in_flight)))

    def _claim_session(self, due_ns: int) -> None:
        if self._unclaimed > 0 and due_ns < self._stop_ns:
            self._unclaimed -= 1
            heapq.heappush(self._due, (due_ns, next(self._order), None))

    def _schedule_arrival(self) -> None:
        if self._phase.arrivals_s is not None and (self._prepared or self._prepare_one()):
            self._claim_session(self._start_ns + int(self._phase.arrivals_s[self._prepared[0][0]] * S))

    def _prepare_ahead(self) -> bool:
        return len(self._prepared) < self._lookahead and self._room_bytes > 0 and self._prepare_one()

    def _prepare_one(self) -> bool:
        if (number := next(self._numbers, None)) is None:
            return False
        asks = self._opening(number)
        if self._phase.first_turns_only:
            asks = asks[:1]
            asks[0].follow, asks[0].think_s = None, 0.0
        self._room_bytes -= sum(ask.held_bytes for ask in asks)
        self._prepared.append((number, asks))
        return True

    def _start_session(self, start_ns: int) -> None:
        if not self._prepared:
            self._prepare_one()
        number, asks = self._prepared.popleft()
        self._room_bytes += sum(ask.held_bytes for ask in asks)
        self._recording.next_session = number + 1
        self._schedule(_Session(self._least_busy_server()), asks, start_ns, first=True)
        self._schedule_arrival()

    def _least_busy_server(self) -> int:
        counts, server = self._sessions_at, 0
        if len(counts) > 1:  # ties go round in turn
            server = min(
                (each % len(counts) for each in range(self._next_server, self._next_server + len(counts))),
                key=counts.__getitem__,
            )
            self._next_server = server + 1
        counts[server] += 1
        return server

    def _schedule(self, session: _Session, asks: list[RequestSpec], from_ns: int, first: bool = False) -> None:
        for ask in asks:
            if (due_ns := from_ns + int(ask.think_s * S)) < self._stop_ns:
                session.unfinished += 1
                # A new session's requests go before the other sessions that were due to start with it.
                heapq.heappush(self._due, (due_ns, next(self._order) - first * 2**60, _Turn(session, ask)))
            else:
                session.out_of_time = True

    def _finish(self, session: _Session, ended_ns: int) -> None:
        session.unfinished -= 1
        if not session.unfinished:
            self._sessions_at[session.server] -= 1
            if not self._open_loop and not session.out_of_time:
                self._claim_session(ended_ns)

    def _take_due(self) -> tuple[Exchange, _Turn] | None:
        """None if what was due was a session's start, whose requests now are."""
        due_ns, _, turn = heapq.heappop(self._due)
        if turn is None:
            self._start_session(due_ns)
            return None
        ask, turn.due_ns, turn.free_ns = turn.ask, due_ns, max(due_ns, self._slot_freed_ns)
        reply = Reply(keep_output=self._phase.keep_replies or (ask.follow is not None and ask.keep_reply))
        request, ask.request = bytes(ask.request), b""
        return Exchange(request, reply, time.time_ns(), ask.output_tokens, turn.session.server), turn

    def _send_due(self, now: int) -> None:
        # A burst is cut into slices, between which the first replies are read.
        while self._due and self._due[0][0] <= now and len(self._in_flight) < self._cap:
            if taken := self._take_due():
                exchange, self._in_flight[taken[0]] = taken
                if self._pool.send(exchange):
                    self._on_end(exchange)
                if exchange.sent_ns > now + 2 * MS:
                    break

    def _on_end(self, exchange: Exchange) -> None:
        if len(self._in_flight) >= self._cap:
            self._slot_freed_ns = exchange.ended_ns
        turn = self._in_flight.pop(exchange)
        self._ended.append((exchange, turn))
        if exchange.broken == REFUSED and self._phase.ends_if_refused:
            self._stop_ns = 0
            self._due.clear()
        if turn.ask.follow is None:  # its user need not wait until it has been parsed
            self._finish(turn.session, exchange.ended_ns)

    def _record_some(self) -> bool:
        """Returns whether it did anything."""
        if not self._ended:
            return False
        stop_ns = time.time_ns() + MS
        while self._ended and time.time_ns() < stop_ns:
            exchange, turn = self._ended.popleft()
            reply = self._record(exchange, turn)
            if follow := turn.ask.follow:
                if not reply.error:  # else nothing that builds on it can be sent
                    self._schedule(turn.session, follow(reply), exchange.ended_ns)
                self._finish(turn.session, exchange.ended_ns)
        return True

    def _record(self, exchange: Exchange, turn: _Turn) -> Reply:
        recording, secrets = self._recording, self._target.secrets
        reply = exchange.parse().finish(exchange.broken, secrets)
        start_ns = turn.due_ns if self._open_loop else exchange.sent_ns
        recording.add(turn.ask, exchange, start_ns, turn.free_ns)
        if self._phase.keep_replies:
            recording.replies.append(((start_ns - recording.origin_ns) / S, masked(reply.whole_text, secrets)))
        return reply

    def _housekeep(self, now: int) -> None:
        self._tick()
        phase = self._phase
        if self._open_loop and self._due:
            self._pool.keep_spare(int(min(SPARE_CONNECTIONS, self._cap - len(self._in_flight))))
        limit_s = min(phase.idle_timeout_s, phase.request_timeout_s or math.inf)
        oldest = next(iter(self._in_flight), None)
        if oldest is None or now - oldest.sent_ns < limit_s * S or now < self._next_expiry_ns:
            return
        self._next_expiry_ns = now + int(limit_s * S / 100)  # looking at every stream is costly
        for connection in list(self._pool.connections.values()):
            if (exchange := connection.exchange) is None or now - exchange.sent_ns < limit_s * S:
                continue
            connection.catch_up()
            if now - exchange.sent_ns >= (phase.request_timeout_s or math.inf) * S:
                reason = f"timed out: no end within load.request_timeout_s={phase.request_timeout_s:g}"
            elif now - (exchange.reply.chunk_times_ns or [0])[-1] >= phase.idle_timeout_s * S:
                reason = f"timed out: no token within load.idle_timeout_s={phase.idle_timeout_s:g}"
            else:
                continue
            connection.close(reason)
            self._on_end(exchange)

    def _abandon(self, now: int) -> None:
        reason = f"timed out: the point's load.timeout_s={self._phase.timeout_s:g} ran out"
        self._recording.cut_short = True
        for connection in list(self._pool.connections.values()):
            connection.close(reason)
        for exchange, turn in (*self._ended, *self._in_flight.items()):
            self._record(exchange, turn)
        while self._open_loop and self._due and self._due[0][0] <= now:  # held back by the cap, and owed an answer
            if not (taken := self._take_due()):
                continue
            exchange, turn = taken
            exchange.sent_ns = exchange.ended_ns = turn.free_ns = now
            exchange.broken = f"{reason} before it could be sent"
            self._record(exchange, turn)
