"""Speed up a reranker, with no labels: python examples/ranking.py [MODEL]"""

import random
import sys

import haltwise as hw

PEOPLE = ["Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivo", "Jun", "Kira", "Leo"]
PLACES = ["Oslo", "Lima", "Pune", "Graz", "Cork", "Kobe", "Accra", "Quito"]
FACTS = {"Where was {} born?": "{} was born in {}.", "Where does {} work?": "{} has a job in {}."}


def search(chance):
    """A question with ten candidates, as a retriever would give them."""
    question, answer = chance.choice(list(FACTS.items()))
    person = chance.choice(PEOPLE)
    others = [(chance.choice(list(FACTS.values())), chance.choice(PEOPLE)) for _ in range(9)]
    facts = chance.sample([(answer, person), *others], 10)
    return {"query": question.format(person), "documents": [a.format(b, chance.choice(PLACES)) for a, b in facts]}


chance = random.Random(0)
model = sys.argv[1] if len(sys.argv) > 1 else "cross-encoder/ms-marco-MiniLM-L6-v2"
logs = [search(chance) for _ in range(300)]
fast = hw.fit(model, logs[:150], calibration=logs[150:], tolerance=0.05, top_k=3)

print(f"speed-up: {fast.speedup:.1f}")
documents = ["Ben was born in Lima.", "Ada has a job in Graz.", "Ada was born in Oslo."]
for hit in fast.rank("Where was Ada born?", documents, top_k=2):
    print(f"{documents[hit['corpus_id']]}: {hit['score']:.2f}")
