"""The commands `predict` and `serve`. On an exported model, or a folder that holds its graph, they import no torch."""

import os
from importlib.util import find_spec
from pathlib import Path

from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError, require
from haltwise.inference.progress import log
from haltwise.loading import answerer, is_exported, load, quickest
from haltwise.prediction.exported import Exported
from haltwise.prediction.tables import PredictOptions

#: The megabytes that a request may have, by what the model takes.
BODY_MB = {"text": 2, "image": 20}


def predict(folder: Path, source: Path, loading: Json, options: Json) -> Json:
    # The graph may lack the original model, and knows nothing of other processes.
    needs_all = options.get("full") or options.get("audit") or int(os.environ.get("WORLD_SIZE", 1)) > 1
    model = load(folder, **loading) if needs_all and not is_exported(folder) else quickest(folder, **loading)
    if not isinstance(model, Exported):
        options = model.refuse_foreign(options, ("out", "inline", "full", *model.options))
    elif foreign := sorted(options.keys() & {"depth_map", "support"}):
        raise HaltwiseError(f"--{foreign[0].replace('_', '-')} does not apply to this model. Leave it out.")
    summary: Json = model.predict_file(source, PredictOptions(**options))
    return summary


def serve(
    folder: Path,
    loading: Json,
    *,
    host: str,
    port: int,
    max_inputs: int,
    max_queue: int,
    max_tokens: int,
    function_timeout: float,
    on_alarm: str = "warn",
    take_over: bool = False,
    api_key: str | None = None,
    audit: float | None = None,
    max_body_mb: float | None = None,
) -> None:
    if on_alarm not in ("warn", "full"):
        raise HaltwiseError(f"Expected --on-alarm warn or full, but got {on_alarm!r}.")
    for package in ("fastapi", "uvicorn", "httptools", "prometheus_client", "python_multipart"):
        if not find_spec(package):  # Importing all of them would delay the start.
            require(package, "The server", "serve")
    from haltwise.server.app import make_app
    from haltwise.server.gate import Limits
    from haltwise.server.running import run

    falls_back = on_alarm == "full"
    model = answerer(quickest(folder, **loading, audits=bool(audit) or falls_back))
    megabytes = max_body_mb or BODY_MB.get(model.preprocessor.takes, 0)
    limits = Limits(round(megabytes * 1e6), max_inputs, max_queue, max_tokens, function_timeout)
    run(make_app(model, folder.name, limits, api_key, audit, falls_back), folder.name, host, port, take_over)


def print_prediction(report: Json) -> None:
    # To standard error, since standard output may hold the table itself.
    count = report["samples"]
    done = f"Denoised {count:,} image" if "images" in report else f"Predicted {count:,} row"
    plural = "" if count == 1 else "s"
    where = f" into {report['out']}" if report["out"] else ""
    cost = "" if report["cost"] is None else f", at {100 * report['cost']:.3g}% of the reference's cost"
    steps = f" ({report['mean_steps']:.1f} steps on average)" if "mean_steps" in report else ""
    log.info("%s%s%s%s%s.", done, plural, where, cost, steps)
    if audit := report.get("audit"):
        outcome = f"alarms: {len(audit['alarms'])}" if audit["alarms"] else "no alarm"
        log.info(
            "Audit: %d of %d early answers that were checked changed; %s.", audit["changed"], audit["audited"], outcome
        )
    if failed := report.get("failed"):
        log.warning("Error: %d could not be done: %s.", len(failed), ", ".join(row["file"] for row in failed))
