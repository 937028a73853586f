"""A gateway, for asyncio or trio, that gives each user a number of tokens a day."""

import datetime
from collections import Counter

from jac_proto import ModelError, Usage, estimate_usage


def with_quota(model, tokens_a_day, longest_answer=4000):
    """Use it as in `serve(with_quota(upstream, 1_000_000), model_name=upstream.names)`."""
    spent = Counter()

    async def limited(request):
        account = request.user, datetime.date.today()
        # Reserve the most that this reply can cost, so that simultaneous requests cannot overspend.
        reserved = (asked := estimate_usage(request).input_tokens) + longest_answer
        if spent[account] + reserved > tokens_a_day:
            message = "you have used today's tokens"
            raise ModelError(message, status=429, code="insufficient_quota", should_retry=False)
        spent[account] += reserved
        usage, pieces = None, 0
        try:
            async for output in model(request):
                if isinstance(output, Usage):
                    usage = (usage or Usage()) + output
                pieces += 1
                yield output
        finally:
            # A reply that is cut off reports no usage, so guess a token for each piece.
            used = usage.input_tokens + usage.output_tokens if usage else asked + pieces
            spent[account] += used - reserved

    return limited
