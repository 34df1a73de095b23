"""Speed up an entity tagger, with no labels: python examples/entities.py [MODEL]"""

import random
import sys
from itertools import product

import haltwise as hw

PEOPLE = ["Ada Okafor", "Ben Larsen", "Chen Wei", "Dara Murphy", "Eli Cohen", "Hana Sato"]
FIRMS = ["Siemens", "Toyota", "the Red Cross", "Unilever"]
PLACES = ["Oslo", "Lima", "New York", "Accra", "Kobe"]
SENTENCES = ["{} left {} and moved to {}.", "{} runs the office of {} in {}.", "Ask {} why {} has quit {}."]

model = sys.argv[1] if len(sys.argv) > 1 else "dslim/bert-base-NER"
texts = [sentence.format(*names) for sentence, *names in product(SENTENCES, PEOPLE, FIRMS, PLACES)]
random.Random(0).shuffle(texts)
# Without student="none", fit spends up to ten more minutes on a student, which pays on real text.
fast = hw.fit(model, texts[:180], calibration=texts[180:], tolerance=0.05, student="none")

print(f"speed-up: {fast.speedup:.1f}")
[entities] = fast.predict(["Hana Sato left Toyota and moved to Lima."]).entities
print(f"entities: {len(entities)}")
for entity in entities:
    print(f"{entity['word']} is {entity['entity_group']}: {entity['score']:.2f}")
