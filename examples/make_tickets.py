"""Writes tickets.jsonl beside this file: the made-up data of `support.py`."""

import json
import random
from pathlib import Path

CUSTOMERS, TICKETS_EACH = 600, 2
REMEDIES = ("refund", "replacement", "voucher")
ITEMS = ("lamp", "kettle", "chair", "radio", "vase", "clock", "mirror", "fan")
FAULTS = ("came broken", "is scratched", "is faulty", "came damaged")

rng = random.Random(0)
with Path(__file__).with_name("tickets.jsonl").open("w") as file:
    for customer in range(CUSTOMERS):
        prefers = rng.choice(REMEDIES)
        for order in rng.sample(range(10, 100), TICKETS_EACH):
            text = f"The {rng.choice(ITEMS)} in order {order} {rng.choice(FAULTS)}."
            row = {"customer": customer, "order": order, "text": text, "prefers": prefers}
            print(json.dumps(row), file=file)
