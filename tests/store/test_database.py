"""The SQL of the store of responses, on SQLite and on PostgreSQL."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jac_bindings.store import connections
from jac_bindings.store.database import open_database
from jac_proto import Limits
from jac_proto.errors import StoreError
from jac_proto.responses.server.database import Row
from jac_proto.responses.server.event_log import Batch
from tests.bindings.asgi_hosts import until

USERS = ["ann", "安\0\ud800", "安\0\ud801"]
LIFETIME, LEASE, MOST = 40, 6, 9000
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)


@pytest.fixture
def worker(database):
    """Opens the store once more, as another worker would."""
    with contextlib.ExitStack() as stack:
        yield lambda **limits: stack.enter_context(
            contextlib.closing(open_database(database.store, Limits(**limits)))
        )


def keep(store, row, now=0, user="ann", made=None, background=False):
    def ancestor(name):
        return made[name]._replace(fields=None)

    return store.keep(user, row, [f"item-{row.id}"], ancestor, background, now)


def find(store, name, now=0, user="ann"):
    return store.find(user, name, lambda name: False, now)


def assert_consistent(database, most):
    rows = database.sql("SELECT id, owner, parent, size, expires FROM jac_responses")
    parents = {parent for _, _, parent, _, _ in rows} - {None}
    fetchable = {name for name, *_, expires in rows if expires is not None}
    assert fetchable | parents == {row[0] for row in rows}
    for owner, size in database.sql("SELECT * FROM jac_users"):
        assert size == sum(row[3] for row in rows if row[1] == owner) <= most
    runs = set(database.sql("SELECT id FROM jac_runs"))
    assert runs == set(database.sql("SELECT id FROM jac_responses WHERE content IS NULL"))
    assert set(database.sql("SELECT response FROM jac_events")) <= runs
    assert {name for (name,) in database.sql("SELECT response FROM jac_items")} <= fetchable


class Model:
    """What one user's part of the store should hold, worked out afresh from every row made."""

    def __init__(self):
        self.made = {}
        self.expires = {}
        self.leases = {}
        self.sizes = {}

    def chain(self, name):
        return [name, *self.chain(self.made[name].parent)] if name else []

    def held(self):
        return {each for name in self.expires for each in self.chain(name)}

    def forget(self, name):
        del self.expires[name]
        self.leases.pop(name, None)

    def add(self, row, now, lease=None):
        """Return whether `row` fits, once the oldest ends of other conversations have gone."""
        before = [dict(each) for each in (self.made, self.expires, self.leases, self.sizes)]
        held, self.made[row.id] = self.held(), row
        for name in set(self.chain(row.parent)) - held:
            self.sizes[name] = 512 + len(self.made[name].content)
        self.sizes[row.id] = 512 + len(row.fields) + len(row.content or b"")
        self.expires[row.id], self.leases[row.id] = now + LIFETIME, lease
        while sum(map(self.sizes.get, held := self.held())) > MOST:
            leaves = held - {self.made[name].parent for name in held} - {row.id}
            if not (idle := [name for name in leaves if (self.leases.get(name) or 0) <= now]):
                self.made, self.expires, self.leases, self.sizes = before
                return False
            self.forget(min(idle, key=self.expires.get))
        return True


@pytest.mark.parametrize("seed", range(3))
def test_two_workers_in_turn_do_as_a_simple_model_does(worker, database, seed):
    rng, models = random.Random(seed), {user: Model() for user in USERS}
    stores = [worker(database_lifetime=LIFETIME, max_user_database_size=MOST) for _ in range(2)]
    for step in range(1, 250):
        now, store, user = step / 2, rng.choice(stores), rng.choices(USERS, [6, 1, 1])[0]
        model, name = models[user], f"r{step}"
        some = rng.choice(list(model.made)[-8:] or ["none"])
        alive = model.expires.get(some, 0) > now
        ended = [each for each, row in model.made.items() if row.content][-6:]
        row = Row(name, rng.choice([None, *ended]), b"{}", rng.randbytes(rng.randint(1, 2500)))
        match rng.choice(["keep"] * 4 + ["begin", "end", "end", "delete", "delete", "sweep"]):
            case "keep":
                fits = model.add(row, now)
                for _ in range(rng.randint(1, 2)):  # A commit whose answer was lost is repeated.
                    assert keep(store, row, now, user, model.made) == fits
            case "begin":
                fits = model.add(Row(name, None, b"{}", None), now, now + LEASE)
                with contextlib.nullcontext() if fits else pytest.raises(StoreError):
                    for _ in range(rng.randint(1, 2)):
                        store.begin(user, name, b"{}", now + LEASE, now)
                stops = store.renew({name: [Batch(0, 1, b"event")]}, [name], now + LEASE)
                assert stops == ({} if fits else {name: "deleted"})
            case "end" if runs := [each for each, it in model.made.items() if not it.content]:
                row = row._replace(id=runs[-1])
                fits = row.id in model.expires and model.add(row, now)
                assert keep(store, row, now, user, model.made, background=True) == fits
            case "delete":
                assert store.delete(user, some, now) == alive
                if alive:
                    model.forget(some)
            case "sweep":
                while store.sweep(now):
                    pass
                for each in models.values():
                    for old in [old for old, when in each.expires.items() if when <= now]:
                        each.forget(old)
        chain = model.chain(some) if model.expires.get(some, 0) > now else []
        found = [(row.id, row.content) for row in find(store, some, now, user)]
        assert found == [(each, model.made[each].content) for each in chain]
        named = {f"item-{some}": some} if found and found[0][1] else {}
        assert store.find_items(user, [f"item-{some}"], now) == named
        assert find(store, some, now, "bob") == []
        if step % 25 == 24:
            assert_consistent(database, MOST)
            names = {name for (name,) in database.sql("SELECT id FROM jac_responses")}
            assert names == set().union(*[each.held() for each in models.values()])


def test_workers_at_once_keep_every_parent_and_the_sizes_right(worker, database):
    def work(seed):
        rng, store = random.Random(seed), stores[seed % 2]
        for step in range(50):
            name, now = f"r{seed}-{step}", time.time()
            some = rng.choice(list(made)[-6:])
            if background := rng.random() < 0.3:
                store.begin("ann", name, b"{}", now, now)
                store.renew({name: [Batch(0, 1, b"event")]}, [name], now)
            row = Row(name, some if rng.random() < 0.7 else None, b"{}", bytes(500))
            if rng.random() < 0.5:
                store.delete("ann", some, now)
            keep(store, row, now, "ann", made, background)
            made[name] = row
            store.sweep(now)
            if chain := find(store, some, now):
                assert [row.parent for row in chain] == [*[row.id for row in chain[1:]], None]

    made = {"root": Row("root", None, b"{}", b"root")}
    stores = [worker(database_lifetime=0.1, max_user_database_size=30_000) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert_consistent(database, 30_000)


def test_two_users_can_each_have_an_item_of_one_id(worker):
    store = worker()
    for user in "ann", "bob":
        store.keep(user, Row(user, None, b"{}", b"[]"), ["item"], None, False, 0)
    found = [store.find_items(user, ["item"], 0) for user in ("ann", "bob", "cat")]
    assert found == [{"item": "ann"}, {"item": "bob"}, {}]


def test_only_its_user_can_cancel_a_run(worker):
    store = worker()
    store.begin("ann", "run", b"{}", LEASE, 0)
    store.cancel("bob", "run")
    assert store.renew({}, {"run": 0}, LEASE) == {}
    store.cancel("ann", "run")
    assert store.renew({}, {"run": 0}, LEASE) == {"run": "cancelled"}


def test_a_long_chain_is_read_only_as_far_as_it_is_unknown(worker):
    store = worker()
    made = {str(n): Row(str(n), str(n - 1) if n else None, b"{}", b"x") for n in range(500)}
    assert keep(store, made["499"], made=made)
    assert [row.id for row in find(store, "499")] == list(made)[::-1]
    assert len(store.find("ann", "499", "498".__eq__, 0)) == 1
    assert store.find("ann", "499", "499".__eq__, 0) == [Row("499", "498", b"{}", None)]


@only_sqlite
def test_no_statement_scans_the_responses(worker, database, monkeypatch):
    def watched(self, connection, statement, *values):
        plan = execute(self, connection, "EXPLAIN QUERY PLAN " + statement, *values)
        scans.update(step[3] for step in plan if step[3].startswith("SCAN"))
        return execute(self, connection, statement, *values)

    store, execute, scans = worker(max_user_database_size=2000), connections._Sqlite._execute, set()
    monkeypatch.setattr(connections._Sqlite, "_execute", watched)
    made = {str(n): Row(str(n), str(n - 1) if n % 3 else None, b"{}", b"x") for n in range(6)}
    store.begin("ann", "2", b"{}", 1, 0)
    store.renew({"2": [Batch(0, 1, b"event")]}, ["2"], 1)
    store.follow("ann", "2", 0, 0)
    store.cancel("ann", "2")
    assert keep(store, made["2"], made=made, background=True) and keep(store, made["5"], made=made)
    assert find(store, "5") and store.find_items("ann", ["item-5"], 0) and store.sweep(1e9)
    store.delete("ann", "5", 0)
    # A sweep looks at each user, as `u`, and `chain` is the result of the recursion.
    assert scans <= {
        "SCAN u",
        "SCAN chain",
        "SCAN u USING COVERING INDEX sqlite_autoindex_jac_users_1",
    }


@only_sqlite
def test_a_long_reader_holds_up_no_deletion_and_the_next_sweep_removes_the_bytes(worker, database):
    store = worker(store_timeout=1000)
    keep(store, Row("a", None, b"{}", b"ammonite"))
    with contextlib.closing(database.connect()) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM jac_responses").fetchall()
        assert store.delete("ann", "a", 0)
    assert database.holds("ammonite")
    store.sweep(0)
    assert not database.holds("ammonite")


def test_a_write_waits_no_longer_than_store_timeout_for_a_lock(worker, database):
    worker()
    store = worker(store_timeout=0.1)
    with database.locked(), pytest.raises(StoreError, match="lock"):
        keep(store, Row("a", None, b"{}", b"x"))


@only_postgres
def test_a_worker_that_freezes_inside_a_transaction_loses_its_users_lock(worker):
    def frozen(name):
        assert keep(other, Row("c", None, b"{}", b"x"))
        return Row(name, None, None, b"x")

    other, store = worker(), worker(store_timeout=1)
    with pytest.raises(StoreError):
        store.keep("ann", Row("b", "a", b"{}", b"x"), [], frozen, False, 0)
    assert find(other, "c") and not find(other, "b")


@only_postgres
def test_the_loser_of_a_deadlock_tries_again(worker, database):
    database.store += "%20-cdeadlock_timeout%3D200"
    store = worker()
    for name in "ab":
        store.begin("ann", name, b"{}", 1, 0)
    with database.connect() as other, ThreadPoolExecutor(1) as pool:
        other.execute("SET deadlock_timeout = '30s'; BEGIN; DELETE FROM jac_runs WHERE id = 'b'")
        renewal = pool.submit(store.renew, {"a": [], "b": []}, ["a", "b"], 2)
        until(lambda: other.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        other.execute("DELETE FROM jac_runs WHERE id = 'a'; COMMIT")
        assert renewal.result() == {"a": "deleted", "b": "deleted"}


@only_postgres
@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_the_databases_encoding_does_not_matter(worker, database, cluster, encoding):
    database.sql(f"CREATE DATABASE {encoding} TEMPLATE template0 ENCODING '{encoding}'")
    database.store = cluster.url.removesuffix("postgres") + encoding.lower()
    store, row = worker(), Row("a", None, b"{}", "恐龙".encode())
    assert keep(store, row, user="安") and find(store, "a", user="安") == [row]
