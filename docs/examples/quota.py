"""A gateway, for asyncio or trio, that gives each user a number of tokens a day."""

import datetime
from collections import Counter

from jac_proto import ModelError, Usage, estimate_usage


def with_quota(model, tokens_a_day, longest_answer=4000):
    """Use it as in `serve(with_quota(upstream, 1_000_000), model_name=upstream.names)`."""
    spent = Counter()

    async def limited(request):
        account, asked = (request.user, datetime.date.today()), estimate_usage(request).input_tokens
        # Reserve tokens before the model runs, so that simultaneous requests cannot overspend.
        if spent[account] + (reserved := asked + longest_answer) > tokens_a_day:
            message = "you have used today's tokens"
            raise ModelError(message, status=429, code="insufficient_quota", should_retry=False)
        spent[account] += reserved
        usage, pieces = Usage(), 0
        try:
            async for output in model(request):
                usage, pieces = usage + output if isinstance(output, Usage) else usage, pieces + 1
                yield output
        finally:
            # A reply that is cut off reports no usage, so guess a token for each piece.
            used = (usage.input_tokens or asked) + (usage.output_tokens or pieces)
            spent[account] += used - reserved

    return limited
