#!/usr/bin/env python3
"""Prints questions whose answer is a number in them, as a task for grpo. See docs/grpo.md."""

import json
import random

SHIPS = ["Marigold", "Osprey", "Heron", "Juniper", "Petrel", "Tern", "Clover", "Dolphin"]


def main() -> None:
    chance = random.Random(0)
    for _ in range(400):
        berths = dict(zip(chance.sample(SHIPS, 2), chance.sample(range(10, 100), 2), strict=True))
        facts = " ".join(f"{ship} is at berth {number}." for ship, number in berths.items())
        asked = chance.choice(list(berths))
        record = {
            "system": "Answer with a number.",
            "question": f"{facts} Where is {asked}?",
            "answer": str(berths[asked]),
        }
        print(json.dumps(record))


if __name__ == "__main__":
    main()
