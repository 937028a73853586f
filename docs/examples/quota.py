"""A gateway, for asyncio or trio, that gives each user a number of tokens a day."""

import datetime
from collections import Counter

from jac_proto import ModelError, Usage


def with_quota(model, tokens_a_day):
    """Use it as in `serve(with_quota(upstream, 1_000_000), model_name=upstream.names)`."""
    spent = Counter()

    async def limited(request):
        account = request.user, datetime.date.today()
        if spent[account] >= tokens_a_day:
            message = "you have used today's tokens"
            raise ModelError(message, status=429, code="insufficient_quota", should_retry=False)
        # A cancelled reply reports no usage, so guess: first the input, then a token a piece.
        guessed, guess = 0, sum(len(getattr(item, "text", "")) for item in request.conversation) / 4
        async for output in model(request):
            if isinstance(output, Usage):
                spent[account] += output.input_tokens + output.output_tokens - guessed
                guessed = 0
            else:
                spent[account] += guess
                guessed += guess
            guess = 1
            yield output

    return limited
