"""The lobby's rule, on a virtual clock."""

from collections import deque

import pytest

from jac_proto._transport.http.lobby import POLL_INTERVAL, Lobby
from jac_proto.limits import Limits


class Client:
    def __init__(self, known=False):
        self.known = known


def lobby_of(*clients, **limits):
    lobby = Lobby(Limits(**limits))
    for client in clients:
        lobby.enter(client, 0)
    return lobby


def poll(lobby, start, end):
    """When each client was closed, to a tenth of a second, while one connection waits."""
    times = (start + n / 10 for n in range(round((end - start) * 10) + 1))
    return {client: round(now, 1) for now in times if (client := lobby.make_room(now))}


def test_one_connection_too_many_is_told_so_until_another_leaves():
    lobby, first, second = Lobby(Limits(max_connections=1)), Client(known=True), Client()
    assert (lobby.enter(first, 0), lobby.enter(second, 0)) == (True, False)
    assert (lobby.make_room(0), lobby.crowded) == (None, False)
    lobby.leave(first)
    assert lobby.enter(Client(), 0)  # The one that is being refused holds no place.


def test_a_silent_connection_cannot_keep_the_servers_last_place():
    lobby = lobby_of(Client(known=True), silent := Client(), max_connections=2)
    assert lobby.crowded
    assert poll(lobby, 0, 5) == {silent: 1}
    assert not lobby.crowded and lobby.enter(Client(), 5)


def test_nobody_waits_or_is_closed_while_there_is_room():
    lobby = lobby_of(*(Client() for _ in range(2000)))
    assert (poll(lobby, 0, 9), lobby.crowded) == ({}, False)


def test_anyone_who_has_shown_a_key_makes_room_and_stays():
    clients = [Client(), Client(), Client()]
    lobby = lobby_of(*clients, max_newcomers=3)
    assert lobby.crowded
    clients[1].known = True
    assert (poll(lobby, 0, 9), lobby.crowded, lobby.clients) == ({}, False, set(clients))


def test_one_that_shows_its_key_at_the_last_moment_stays():
    lobby = lobby_of(client := Client(), max_newcomers=1)
    assert lobby.make_room(1 - POLL_INTERVAL / 2) is None
    client.known = True
    assert (poll(lobby, 1, 2), lobby.crowded) == ({}, False)


@pytest.mark.parametrize(("room", "grace"), [(2, 1), (512, 1), (1024, 2), (2048, 4), (4096, 4)])
def test_only_the_oldest_gives_way_and_only_after_its_grace(room, grace):
    clients = [Client() for _ in range(room)]
    assert poll(lobby_of(*clients, max_newcomers=room), 0, 9) == {clients[0]: grace}


@pytest.mark.parametrize(("known", "room"), [(0, 50), (60, 20), (100, 1)])
def test_newcomers_take_at_most_half_of_the_free_descriptors(known, room):
    lobby = Lobby(Limits(), descriptors=100)
    for _ in range(known):
        lobby.enter(Client(known=True), 0)
    for now in range(200):
        if lobby.make_room(now) or lobby.crowded:
            break
        lobby.enter(Client(), now)
    assert len(lobby.clients) == known + room


@pytest.mark.parametrize("room", [512, 2048])
@pytest.mark.parametrize("hangs_up_after", [0.9, 3.5, 99])
@pytest.mark.parametrize("arrives_at", [0, 5])
def test_a_flood_cannot_shut_out_a_client(room, hangs_up_after, arrives_at):
    """The flood fills the lobby and the listener's backlog, and comes back when it is closed."""
    lobby, inside, keyed = Lobby(Limits(max_newcomers=room)), {}, Client()
    queue = deque(Client() for _ in range(room + 2048))

    def close(client):
        assert client is not keyed
        lobby.leave(client)
        del inside[client]
        queue.append(Client())

    for now in (tick / 10 for tick in range((arrives_at + 10) * 10)):  # It gives up after 10 s.
        if now == arrives_at:
            queue.append(keyed)
        if now - inside.get(keyed, now) > 0.7:  # It has a slow round trip to make.
            return
        for client in [each for each, since in inside.items() if now - since > hangs_up_after]:
            close(client)
        while queue:
            if oldest := lobby.make_room(now):
                close(oldest)
            if lobby.crowded:
                break
            lobby.enter(client := queue.popleft(), now)
            inside[client] = now
    pytest.fail("the client with a key was shut out")


def test_closed_connections_are_reported_at_most_every_ten_seconds():
    lobby, reports = Lobby(Limits(max_newcomers=1)), {}
    assert lobby.report(0) == 0
    for now in range(1, 22):
        lobby.enter(client := Client(), now - 1)
        assert lobby.make_room(now) is client
        if count := lobby.report(now):
            reports[now] = count
    assert reports == {1: 1, 11: 10, 21: 10}
