#!/usr/bin/env python3
"""Prints questions whose answer is a number in them, as a task for grpo. See docs/grpo.md."""

import itertools
import json

SHIPS = ["Marigold", "Osprey", "Heron", "Juniper", "Petrel"]


def main() -> None:
    for ship, berth in itertools.product(SHIPS, range(10, 100)):
        question = f"{ship} is at berth {berth}. Extract the number."
        print(json.dumps({"system": "Be brief.", "question": question, "answer": str(berth)}))


if __name__ == "__main__":
    main()
