"""The example's chat task as both sides of workload F play it: a call, and then a reply."""

from examples.support import Shop, Support

# TRL refuses a tool unless it describes every argument.
for tool in (Shop.refund, Shop.replacement, Shop.voucher):
    tool.__doc__ = f"{tool.__doc__}\n\nArgs:\n    order: Its number."


class SupportWithReply(Support):
    max_turns = 2
