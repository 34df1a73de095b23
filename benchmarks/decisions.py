"""How often a saved fit's labels and decisions differ from the reference's: python benchmarks/decisions.py DIR TEXTS

DIR holds a fitted classifier, and TEXTS are inputs that the fit has not seen. A decision is whether a label's
probability is above a threshold. Each fit is recorded under its --name, beside those that were recorded before.
"""

import argparse
import json
from pathlib import Path

from cases import record

import haltwise as hw
from haltwise.data.sources import read_samples

THRESHOLDS = (0.9, 0.95, 0.99)
RESULTS = Path("results", "decisions.json")


def changes(fitted, texts):
    """Compare what `predict` serves with the reference, on the probabilities that a user's code would compare."""
    served = fitted.predict(texts)
    reference = fitted.predict(texts, full=True)
    ours, theirs = (fitted.decoder.probabilities(each.output.numpy()).astype(float) for each in (served, reference))
    shares = served.exit.bincount(minlength=len(fitted.exit_names)) / len(texts)
    return {
        "texts": len(texts),
        "tolerance": fitted.certificate.tolerance,
        "certified_thresholds": fitted.certificate.thresholds,
        "exit_shares": dict(zip(fitted.exit_names, shares.tolist(), strict=True)),
        "percent_changed": {
            "label": 100 * fitted.decoder.changed(served.output.numpy(), reference.output.numpy()).mean(),
            **{str(each): 100 * ((ours > each) != (theirs > each)).any(1).mean() for each in THRESHOLDS},
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A saved classifier.")
    parser.add_argument("texts", type=Path, help="A file of texts. Those that the fit has seen are left out.")
    parser.add_argument("--name", default="sst2", help="The name of this fit in the results.")
    options = parser.parse_args()
    fitted = hw.load(options.model)
    samples = read_samples(options.texts, labels="ignored")
    fresh = samples.take((~fitted.record.ledger.has_seen(samples.hashes())).nonzero()[:, 0])
    if not len(fresh):
        raise SystemExit(f"The fit has seen every text of {options.texts}. Pass others.")
    table = json.loads(RESULTS.read_text())["table"] if RESULTS.exists() else {}
    table[options.name] = changes(fitted, list(fresh.items))
    record("decisions", "python benchmarks/decisions.py DIR TEXTS --name NAME", table)


if __name__ == "__main__":
    main()
