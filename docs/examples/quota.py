"""A gateway that gives each user a number of tokens a day."""

import datetime
from collections import Counter

from jac_proto import ModelError, Usage


def with_quota(model, tokens_a_day):
    """Wraps a model. Serve the result: `serve(with_quota(Upstream(url, name), 1_000_000))`."""
    spent = Counter()

    async def limited(request):
        account = request.user, datetime.date.today()
        if spent[account] >= tokens_a_day:
            message = "you have used today's tokens"
            raise ModelError(message, status=429, code="insufficient_quota", should_retry=False)
        guessed = 0  # A reply that is cancelled reports no usage, so charge as it goes.
        async for output in model(request):
            if isinstance(output, Usage):
                spent[account] += output.input_tokens + output.output_tokens - guessed
                guessed = 0
            else:
                spent[account] += 1
                guessed += 1
            yield output

    return limited
