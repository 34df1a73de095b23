"""`fit vamp` on the paper's problem, against scikit-learn's Lasso.

pip install scikit-learn && python benchmarks/against_lasso.py
"""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from cases import haltwise, record
from joblib import Parallel, delayed
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

import haltwise as hw
from haltwise.papers.sparse.problems import measure, nmse, paper_matrix, paper_signals
from haltwise.runtimes.timing import benchmark

SNRS = (20, 30, 40)
PROBLEMS = 3000
ROUNDS = 3
#: The loosest stopping tolerance within this many dB of the best is Lasso's setting.
SLACK = 0.1


def solve(matrix, b, penalty, tolerance, gram):
    solver = Lasso(penalty / len(matrix), fit_intercept=False, precompute=gram, tol=tolerance, max_iter=5000)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return solver.fit(np.asfortranarray(matrix), b.T).coef_


def lasso(matrix, b, penalty, tolerance, gram):
    """Lasso takes its problems one by one, so it gets a process for each of torch's threads."""
    parts = b.tensor_split(torch.get_num_threads())
    jobs = (delayed(solve)(matrix.numpy(), part.numpy(), penalty, tolerance, gram) for part in parts)
    return torch.from_numpy(np.concatenate(Parallel(len(parts))(jobs)))


def tuned(matrix, b, x):
    """The best penalty, then the loosest tolerance that keeps its quality, then the faster way to get there."""
    penalty = min(np.geomspace(0.005, 0.08, 9).tolist(), key=lambda each: nmse(lasso(matrix, b, each, 1e-4, True), x))
    errors = {each: nmse(lasso(matrix, b, penalty, each, True), x) for each in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4)}
    tolerance = max(each for each, error in errors.items() if error <= min(errors.values()) + SLACK)

    def seconds(gram):
        start = time.perf_counter()
        lasso(matrix, b, penalty, tolerance, gram)
        return time.perf_counter() - start

    return {"penalty": penalty, "tolerance": tolerance, "gram": min((True, False), key=seconds)}


def main():
    torch.manual_seed(0)
    matrix = paper_matrix()
    examples = paper_signals(6000)
    tuning = paper_signals(300)
    test = paper_signals(PROBLEMS)
    with tempfile.TemporaryDirectory() as folder:
        problem = Path(folder, "problem.npz")
        np.savez(problem, A=matrix.numpy(), x=examples.numpy())
        noise = [f"--snr={snr}" for snr in SNRS]
        fitted = haltwise("fit", "vamp", problem, *noise, "--batch-size", 256, "--out", Path(folder, "run"))
        solver = hw.load(Path(folder, "run"))
    settings = tuned(matrix, measure(matrix, tuning, SNRS), tuning)
    b = measure(matrix, test, SNRS)
    methods = {
        "vamp": lambda b: solver.predict(b).output,
        "vamp-full": lambda b: solver.predict(b, full=True).output,
        "lasso": lambda b: lasso(matrix, b, **settings),
    }
    times = benchmark(methods, [b] * ROUNDS, torch.device("cpu"))
    table = {name: {"nmse": nmse(run(b), test), "seconds": np.median(times[name])} for name, run in methods.items()}
    table["lasso"] |= {name: str(value) for name, value in settings.items()}
    table["vamp"] |= {
        "steps": float(solver.predict(b).steps.double().mean()),
        "speedup_over_lasso": table["lasso"]["seconds"] / table["vamp"]["seconds"],
        "fit_seconds": fitted["seconds"],
        "fit_peak_mb": fitted["peak_mb"],
    }
    record("lasso", "python benchmarks/against_lasso.py", table)


if __name__ == "__main__":
    main()
