"""Several sites over one SQLite file, on one virtual clock, with a store that can be made to fail.

`Cluster.settle` does what a binding does: it runs each job and handles each timer that is due.
"""

import json
import sqlite3
from contextlib import closing

from jac_bindings.store.database import open_database
from jac_proto._transport.http.credentials import Keys
from jac_proto.errors import StoreError
from jac_proto.limits import Limits
from jac_proto.model.runs import RunLimiter
from jac_proto.responses.server import Site
from tests.responses.server.support import WALL_TIME, key_of, read_events


class Cluster:
    """The workers share a database at `path`. Without one, each has only its memory."""

    def __init__(self, path):
        self.path = path
        self.now = 0.0
        self.workers = []

    def worker(self, lock=None, **limits):
        self.workers.append(worker := Worker(self, Limits(**limits), lock))
        return worker

    def settle(self):
        for _ in range(10_000):
            if not any([worker.step() for worker in self.workers]):
                return
        raise AssertionError("a machine keeps asking for its timer")

    def wait(self, seconds):
        end = self.now + seconds
        self.settle()
        while self.now < end:
            deadlines = [m.next_deadline() for worker in self.workers for m in worker.machines]
            self.now = min([end, *(each for each in deadlines if each is not None)])
            self.settle()

    def rows(self):
        """The id and content of each row of the database."""
        with closing(sqlite3.connect(self.path)) as connection:
            return dict(connection.execute("SELECT id, content FROM jac_responses"))

    def close(self):
        for worker in self.workers:
            if worker.database:
                worker.database.close()


class Faulty:
    """A database whose `failing` methods raise. Each function in `before` is called once."""

    def __init__(self, database):
        self.failing = ()
        self.error = StoreError("the disk is on fire")
        self.before = {}
        self.calls = []
        self._database = database

    def __getattr__(self, name):
        def call(*args):
            self.calls.append(name)
            self.before.pop(name, lambda: None)()
            if name in self.failing:
                raise self.error
            return getattr(self._database, name)(*args)

        return call


class Worker:
    """One site. While it is `stalled`, its jobs wait in `jobs`."""

    def __init__(self, cluster, limits, lock):
        self.cluster = cluster
        self.database = cluster.path and Faulty(open_database(cluster.path, limits))
        self.limiter = RunLimiter(limits)
        self.log, self.records, self.machines, self.jobs, self.requests = [], [], [], [], []
        self.stalled = False
        self.site = Site(
            Keys({"ann": "key-ann", "bob": "key-bob"}),
            lambda: WALL_TIME + cluster.now,
            model_name="echo",
            limits=limits,
            lock=lock,
            on_record=self.records.append,
            database=self.database,
            on_store_error=self.log.append,
            limiter=self.limiter,
        )

    def step(self):
        """Do what is due, and return whether anything was."""
        busy = False
        for request in self.requests:
            request.adopt(request.exchange.take_work())
        for machine in list(self.machines):
            self.jobs += iter(machine.next_job, None)
            if (due := machine.next_deadline()) is not None and due <= self.cluster.now:
                machine.handle_timer(self.cluster.now)
                busy = True
        while self.jobs and not self.stalled:
            self.jobs.pop(0).run()
            busy = True
        return busy

    def kill(self):
        """Stop driving the machines, and return them."""
        machines, self.machines = self.machines, []
        return machines

    def send(self, method, target="", body=None, user="ann"):
        return Request(self, method, f"/v1/responses{target}", body, user)

    def post(self, user="ann", **fields):
        return self.send("POST", "", {"input": "hi"} | fields, user)

    def get(self, target, user="ann"):
        return self.send("GET", f"/{target}", user=user)

    def delete(self, response_id, user="ann"):
        return self.send("DELETE", f"/{response_id}", user=user)

    def cancel(self, response_id, user="ann"):
        return self.send("POST", f"/{response_id}/cancel", user=user)

    def follow(self, response_id, after=-1):
        return self.get(f"{response_id}?stream=true&starting_after={after}")

    def turn(self, *outputs, **fields):
        """The id of a response that has been stored."""
        response = self.post(**fields).answer(*outputs or ["ok"]).json
        assert response["store"] is True
        return response["id"]

    def session(self):
        self.machines.append(session := self.site.session("ann", self.cluster.now))
        return session


class Request:
    """One HTTP request. `reply` is None until a model is to run for it."""

    def __init__(self, worker, method, target, body, user):
        self.worker, self.cluster = worker, worker.cluster
        self.reply, self._taken = None, b""
        self.exchange = worker.site.route(method, target, key_of(user), self.cluster.now)
        data = body if isinstance(body, bytes) else json.dumps(body).encode() if body else b""
        self.exchange.receive_body(data, self.cluster.now)
        worker.requests.append(self)
        worker.machines.append(self.exchange)
        self.adopt(self.exchange.end_body(self.cluster.now))
        self.cluster.settle()

    def adopt(self, reply):
        self.reply = reply or self.reply
        if reply and reply.background:
            self.id = reply.background.id
            self.worker.machines.append(reply.background)

    def add(self, *outputs):
        for output in outputs:
            self.reply.add(output, self.cluster.now)
        if self.reply.background:
            self.reply.background.flush()
        return self

    def answer(self, *outputs):
        self.add(*outputs).reply.finish(self.cluster.now)
        self.cluster.settle()
        return self

    @property
    def status(self):
        return self.exchange.answer.status

    @property
    def ended(self):
        return self.exchange.answer.ended

    @property
    def body(self):
        self._taken += self.exchange.take(10**9)
        return self._taken

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]

    @property
    def events(self):
        return read_events(self.body, first=None)

    @property
    def said(self):
        """The texts of the conversation that the model is given."""
        return [getattr(item, "text", item) for item in self.reply.request.conversation]
