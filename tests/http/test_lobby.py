"""The lobby's rule, on a virtual clock."""

from collections import deque

import pytest

from jac_proto.http.lobby import POLL_INTERVAL, Lobby
from jac_proto.limits import Limits


class Client:
    def __init__(self, standing="expected", tls_steps=0):
        self.standing, self.tls_steps = standing, tls_steps


def lobby_of(*clients, now=0, **limits):
    lobby = Lobby(Limits(**limits))
    for client in clients:
        lobby.enter(client, now)
    return lobby


def poll(lobby, start, end, step=POLL_INTERVAL):
    """When each client was closed, to a tenth of a second."""
    times = (start + step * n for n in range(1, round((end - start) / step) + 1))
    return {client: round(now, 1) for now in times for client in lobby.make_room(now)}


def test_one_connection_too_many_is_told_so_until_another_leaves():
    lobby, first, second = Lobby(Limits(max_connections=1)), Client("known"), Client()
    assert (lobby.enter(first, 0), lobby.enter(second, 0)) == (True, False)
    assert (lobby.make_room(0), lobby.crowded) == ([], False)
    lobby.leave(first, 0)
    assert lobby.enter(Client(), 0)  # The one that is being refused holds no place.


def test_a_silent_connection_cannot_keep_the_servers_last_place():
    lobby = lobby_of(Client("known"), silent := Client(), max_connections=2)
    assert lobby.crowded
    assert poll(lobby, 0, 5) == {silent: 4}
    assert not lobby.crowded and lobby.enter(Client(), 5)


def test_nobody_is_closed_while_there_is_room():
    lobby = lobby_of(Client(), Client("answered"), max_newcomers=2)
    assert (poll(lobby, 0, 9), lobby.crowded) == ({}, False)


def test_anyone_who_has_shown_a_key_makes_room_and_stays():
    clients = [Client(), Client(), Client()]
    lobby = lobby_of(*clients, max_newcomers=2)
    assert lobby.crowded
    clients[1].standing = "known"
    assert (poll(lobby, 0, 9), lobby.crowded, lobby.clients) == ({}, False, set(clients))


def test_each_step_of_tls_earns_a_new_allowance():
    lobby = lobby_of(Client("kept waiting"), client := Client(), max_newcomers=1)
    assert poll(lobby, 0, 3) == {}
    client.tls_steps = 1
    assert poll(lobby, 3, 5) == {}
    client.tls_steps = 2
    assert poll(lobby, 5, 10) == {client: 9}


@pytest.mark.parametrize(("tls_steps", "closed_at"), [(0, 0.5), (2, 1.5)])
def test_one_that_was_answered_without_a_key_has_the_short_allowance(tls_steps, closed_at):
    client = Client("answered", tls_steps)
    lobby = lobby_of(Client("kept waiting"), client, max_newcomers=1)
    assert poll(lobby, 0, 9) == {client: closed_at}


def test_the_wait_for_a_key_lookup_is_not_charged():
    lobby = lobby_of(Client("kept waiting"), client := Client("kept waiting"), max_newcomers=1)
    assert poll(lobby, 0, 9) == {}
    client.standing = "expected"
    assert poll(lobby, 9, 14) == {client: 13}


def test_a_busy_server_charges_only_those_that_it_has_answered():
    lobby = lobby_of(Client(), Client(), pest := Client("answered"), max_newcomers=1)
    assert poll(lobby, 0, 30, step=3) == {pest: 3}


def test_a_burst_whose_clients_take_seconds_over_each_step_all_get_in():
    lobby, queue, inside = Lobby(Limits()), [Client() for _ in range(4000)], {}
    for now in (n / 10 for n in range(600)):
        for client, since in inside.items():
            client.tls_steps = int(now - since > 3)
            client.standing = "known" if now - since > 6 else "expected"
        assert lobby.make_room(now) == []
        while queue and not lobby.crowded:
            lobby.enter(client := queue.pop(), now)
            inside[client] = now
    assert [client.standing for client in inside] == ["known"] * 4000


@pytest.mark.parametrize(
    ("standing", "tls_steps", "hangs_up_after"),
    [("expected", 0, 99), ("expected", 2, 99), ("answered", 2, 99), ("expected", 0, 3.5)],
)
@pytest.mark.parametrize("arrives_at", [0, 15])
def test_a_flood_cannot_shut_out_a_client(standing, tls_steps, hangs_up_after, arrives_at):
    """The flood keeps four lobbies' worth of connections, as many as the listener's backlog."""
    lobby, inside, keyed = Lobby(Limits(max_newcomers=32)), {}, Client(tls_steps=1)
    queue = deque(Client(standing, tls_steps) for _ in range(128))
    for tick in range((arrives_at + 10) * 100):  # A client gives up after 10 s.
        now = tick / 100
        if now == arrives_at:
            queue.append(keyed)
        if now - inside.get(keyed, now) > 0.7:  # It has a slow round trip to make.
            return
        closed = lobby.make_room(now)
        assert keyed not in closed
        for client in {*closed, *(c for c, at in inside.items() if now - at > hangs_up_after)}:
            lobby.leave(client, now)
            del inside[client]
            queue.append(Client(standing, tls_steps))
        while queue and not lobby.crowded:
            lobby.enter(client := queue.popleft(), now)
            inside[client] = now
    pytest.fail("the client with a key was shut out")


@pytest.mark.parametrize(("start", "allowance"), [(5, 0.5), (15, 4)])
def test_the_allowance_is_short_only_just_after_a_flood(start, allowance):
    lobby = lobby_of(Client(), Client(), Client(), max_newcomers=2)
    assert len(poll(lobby, 0, 5)) == 3
    for _ in range(3):
        lobby.enter(Client(), start)
    assert set(poll(lobby, start, start + 5).values()) == {start + allowance}


def test_a_stray_connection_and_clients_that_leave_make_no_flood():
    waiting = [Client("kept waiting") for _ in range(4)]
    lobby = lobby_of(stray := Client(), *waiting, max_newcomers=4)
    assert poll(lobby, 0, 5) == {stray: 4}
    for client in (stray, *waiting):
        lobby.leave(client, 5)
    for _ in range(5):
        lobby.enter(Client(), 5)
    assert set(poll(lobby, 5, 10).values()) == {9}


def test_closed_connections_are_reported_at_most_every_ten_seconds():
    lobby, reports = Lobby(Limits(max_newcomers=1)), {}
    assert lobby.report(0) == 0
    for now in range(1, 22):
        for _ in range(2):
            lobby.enter(Client("answered"), now - 1)
        assert len(lobby.make_room(now)) == 2
        if count := lobby.report(now):
            reports[now] = count
    assert reports == {1: 2, 11: 20, 21: 20}
