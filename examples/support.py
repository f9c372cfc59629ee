"""A shop's agent whose customers each have a lasting, unspoken wish. See docs/chat.md."""

from mage_jax import Chat, ChatTask, Outcome

SYSTEM = "You work for a shop. Settle each complaint with one tool call."


class Shop:
    """What the agent has done about one ticket."""

    def __init__(self) -> None:
        self.remedies: list[tuple[str, int]] = []

    def refund(self, order: int) -> str:
        """Pay the money back."""
        return self._settle("refund", order)

    def replacement(self, order: int) -> str:
        """Send the item again."""
        return self._settle("replacement", order)

    def voucher(self, order: int) -> str:
        """Give store credit."""
        return self._settle("voucher", order)

    def _settle(self, remedy: str, order: int) -> str:
        self.remedies.append((remedy, order))
        return "Done."


class Support(ChatTask):
    data = "tickets.jsonl"  # Beside this file. make_tickets.py wrote it.
    group_by = "customer"
    max_turns = 1

    async def run(self, chat: Chat, row: dict) -> Outcome:
        shop = Shop()
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["text"]}]
        await chat.run(messages, tools=[shop.refund, shop.replacement, shop.voucher])
        right = shop.remedies == [(row["prefers"], row["order"])]
        return Outcome(
            reward=right,
            score=right,
            success=right,
            feedback=f"I prefer a {row['prefers']}.",
            metrics={"calls": len(shop.remedies)},
        )
