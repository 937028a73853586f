"""Measures what dropped connections cost a 60 s answer, with and without resume.

    python drop_study.py [ANSWERS]

Each figure is the mean over ANSWERS seeded runs (200 by default), in simulated seconds. Drops come
at random, and the round trip is 100 ms. Without resume, the caller asks again as soon as it fails.
"""

import sys
from random import Random
from statistics import mean

from jac_proto.testing import Link, Pair, Pause

LENGTH = 60
GAPS = (300, 60, 30)


def answer(gap, silent, resume, seed):
    """Return the seconds for which the model ran, and those until an answer was whole."""
    random, paid = Random(seed), []

    def model(request):
        for second in range(LENGTH):
            started = pair.now
            try:
                yield Pause(1)
            finally:  # A model that is stopped has still been paid for until then.
                paid.append(pair.now - started)
            yield f"{second} "

    pair = Pair(model, Link(delay=0.05), client={"reconnect": resume}, seed=seed)
    start = pair.now
    turn = pair.client.send_message("Count.", pair.now)
    while not turn.done:
        try:
            pair.run_until(lambda turn=turn: turn.ended, timeout=random.expovariate(1 / gap))
        except TimeoutError:
            pair.cut(silent=silent)
        if turn.error:
            pair.reconnect()
            turn = pair.client.send_message("Count.", pair.now)
    assert turn.text.split() == [str(second) for second in range(LENGTH)]
    return sum(paid), pair.now - start


def main(answers=200):
    print(f"{'':17}without resume    with resume\ndrop    mean gap   model    wait   model    wait")
    for silent in False, True:
        for gap in GAPS:
            figures = []
            for resume in False, True:
                runs = [answer(gap, silent, resume, seed) for seed in range(int(answers))]
                figures += map(mean, zip(*runs, strict=True))
            kind = "silent" if silent else "reset"
            print(f"{kind:8}{gap:8}" + "".join(f"{figure:8.1f}" for figure in figures))


if __name__ == "__main__":
    if len(sys.argv) > 2 or not all(word.isdecimal() and int(word) for word in sys.argv[1:]):
        sys.exit(__doc__)
    main(*sys.argv[1:])
