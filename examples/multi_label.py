"""Fit a fast model for tickets that may each have several topics: python examples/multi_label.py [MODEL]"""

import random
import sys

import haltwise as hw

COMPLAINTS = {
    "cards": ["my card is lost", "the pin is wrong", "a card never came"],
    "loans": ["the loan rate rose", "my debt is too high", "a loan was refused"],
    "access": ["I cannot log in", "the app is down", "my password expired"],
}
OPENINGS = ["", "Hello,", "Please help:", "Since Monday", "Once again", "Sorry, but"]


def ticket(chance):
    topics = chance.sample(list(COMPLAINTS), chance.choice([1, 1, 2]))
    complaints = " and ".join(chance.choice(COMPLAINTS[topic]) for topic in topics)
    return f"{chance.choice(OPENINGS)} {complaints}, ticket {chance.randrange(1000)}", topics


chance = random.Random(0)
model = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
texts, labels = map(list, zip(*(ticket(chance) for _ in range(600)), strict=True))
fast = hw.fit(model, (texts, labels), tolerance=0.05, student="none")

print(f"speed-up: {fast.speedup:.1f}")
result = fast.predict(["Hello, the loan rate rose and my card is lost, ticket 7"])
for name, probability in zip(result.names, result.probabilities[0], strict=True):
    print(f"{name}: {probability:.2f}")
