from jac_proto.http.lobby import Lobby
from jac_proto.limits import Limits


class Client:
    known = False


def test_one_connection_too_many_is_told_so_until_another_leaves():
    lobby, first, second = Lobby(Limits(max_connections=1)), Client(), Client()
    assert (lobby.enter(first, 0), lobby.enter(second, 0)) == (True, False)
    lobby.leave(first)
    lobby.leave(second)
    assert lobby.enter(Client(), 0)


def test_the_oldest_newcomer_goes_once_it_has_had_a_second():
    lobby, oldest = Lobby(Limits(max_newcomers=2)), Client()
    lobby.enter(oldest, 0)
    assert (lobby.make_room(5), lobby.crowded) == (None, False)
    lobby.enter(Client(), 0.5)
    assert (lobby.make_room(0.9), lobby.crowded) == (None, True)
    assert (lobby.make_room(1), lobby.crowded) == (oldest, False)


def test_one_who_has_shown_a_key_makes_room_and_stays():
    lobby, client = Lobby(Limits(max_newcomers=1)), Client()
    lobby.enter(client, 0)
    client.known = True
    assert (lobby.make_room(0), lobby.crowded, lobby.clients) == (None, False, {client})
