"""The `haltwise` command. Each verb imports what it needs, so that `--help` does not wait for torch."""

import io
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from haltwise.cli.console import USER_MISTAKE, reporting, show, tidy_on_signals, usage_errors_as_json
from haltwise.inference.errors import version

app = typer.Typer(
    help="Let a network stop as soon as it knows the answer.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)

# The groups of options in `--help`, which shows them in the order of their first parameters.
in_data = partial(Option, rich_help_panel="Data")
in_certificate = partial(Option, rich_help_panel="Certificate")
in_serving = partial(Option, rich_help_panel="How it is served")
in_students = partial(Option, rich_help_panel="Students")
in_model = partial(Option, rich_help_panel="Model")
in_training = partial(Option, rich_help_panel="Fine-tuning and training")
in_sparse = partial(Option, rich_help_panel="Sparse recovery")
in_denoising = partial(Option, rich_help_panel="Denoising")
in_few_shot = partial(Option, rich_help_panel="Few-shot learning")
in_running = partial(Option, rich_help_panel="Running")

Folder = Annotated[Path, Argument(metavar="DIR", help="A saved model, or the shipped `denoiser`.")]
Served = Annotated[Path, Argument(metavar="MODEL", help="A saved model, an exported .onnx file or `denoiser`.")]
Data = Annotated[Path, Argument(help="A table of texts, a folder of images, or an array file.")]
Json = Annotated[bool, in_running("--json", help="Print one JSON object, alone, on standard output.")]
OwnModel = Annotated[
    str | None, Option("--model", help="module:factory for a model from your own code, or call:module:function.")
]
Device = Annotated[str, in_serving(help="auto, cpu, cuda, ...")]
Runtime = Annotated[str | None, in_serving(help="torch or onnx. Default: the one that the model was fitted for.")]
Text = Annotated[
    list[str] | None, in_data(help="The column of texts, by name or number; twice for pairs. Default: guessed.")
]
Label = Annotated[
    list[str] | None, in_data(help="The column of labels; repeat it for columns of 0 and 1. Default: guessed.")
]
Encoding = Annotated[str | None, in_data(help="Of text files, such as shift_jis. Default: UTF or Windows-1252.")]
Snr = Annotated[
    list[float] | None, in_sparse(help="For signals without measurements: the SNR in dB; repeat it to mix.")
]
Sigma = Annotated[
    list[float] | None, in_denoising(help="For clean photos: noise to add, of 255; repeat it to mix (0 to 75).")
]
Ways = Annotated[int | None, in_few_shot(help="For a few-shot learner: the classes in a task (5).")]
Shots = Annotated[list[int] | None, in_few_shot(help="Examples of each class in a task; twice for a range (1 to 5).")]
Vary = Annotated[str | None, in_few_shot(help="Whether the shots vary by class (the default) or by task.")]
Group = Annotated[str | None, in_data(help="A column whose rows belong together, such as a customer.")]
Labels = Annotated[Path | None, Option(help="The table from calibrate --to-label, with its labels filled in.")]
NoLabels = Annotated[bool, in_data("--no-labels", help="Go by the model's own answers, not by labels.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"haltwise {version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None: ...


@app.command()
def demo(out: Annotated[Path | None, Option(help="A folder to save the model in.")] = None, json: Json = False) -> None:
    """Train a small CNN with exits on Fashion-MNIST, certify it and time it. Needs no download."""
    with reporting(json):
        from haltwise.cli import commands, summary

        show(commands.demo(out), summary.print_fit, json)


@app.command()
def fit(
    model: Annotated[
        str,
        Argument(
            help="A Hugging Face name or folder, timm:NAME, torchvision:NAME, module:factory; "
            "call:module:function or logged, for a student that defers; to train from scratch, "
            "mnist-cnn, nin, alexnet8, alexnet11 or vgg16; the solvers vamp and lista; "
            "denoiser or dncnn; the few-shot learners fewshot and maml."
        ),
    ],
    data: Data,
    out: Annotated[Path, Option(help="The folder to save into.")],
    tolerance: Annotated[
        float | None,
        Option(
            help="The share of accuracy, F1, nDCG, answers or a score's range that may be lost (0.01). Else, dB (0.1)."
        ),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(
            help="The minutes that the whole fit may take (10), apart from downloads and a function's own time. "
            "The cheap students are trained even if the time is up."
        ),
    ] = None,
    calibration: Annotated[Path | None, Option(help="Unseen data to certify on. Default: part of DATA.")] = None,
    test: Annotated[Path | None, Option(help="Data to evaluate on at the end. They choose nothing.")] = None,
    text: Text = None,
    label: Label = None,
    no_labels: NoLabels = False,
    group: Group = None,
    encoding: Encoding = None,
    confidence: Annotated[float, in_certificate(help="The probability with which the tolerance holds.")] = 0.9,
    per_class: Annotated[bool, in_certificate("--per-class", help="Certify the tolerance within every class.")] = False,
    threshold: Annotated[
        list[float] | None,
        in_certificate(
            metavar="P", help='Also certify the decision "probability above P", for every label; repeat it.'
        ),
    ] = None,
    top_k: Annotated[
        int | None, in_certificate(help="How many of a ranking's first documents are certified (10).")
    ] = None,
    device: Device = "auto",
    runtime: Annotated[
        str | None, in_serving(help="auto (the default: the fastest on --device), torch or onnx.")
    ] = None,
    int8: Annotated[
        bool | None, in_serving("--int8/--no-int8", help="By default int8 is tried, model by model.")
    ] = None,
    precision: Annotated[
        str | None, in_serving(help="bf16 or fp16, to serve and certify under autocast. Default: no.")
    ] = None,
    batch_size: Annotated[
        int | None, in_serving(help="The batch size to serve at (32; zero-shot, 32 pairs; to denoise or few-shot, 1).")
    ] = None,
    self_contained: Annotated[
        bool, in_serving("--self-contained", help="Save the base model's weights too, for a machine with no network.")
    ] = False,
    student: Annotated[
        str | None,
        in_students(help="auto (the default), none, or a pretrained text encoder for a student to start from."),
    ] = None,
    unlabelled: Annotated[Path | None, in_students(help="More texts for students to learn from.")] = None,
    from_: Annotated[
        Path | None,
        in_students(
            "--from",
            metavar="DIR",
            help="Start from that fit's students, as after retraining the model or for new traffic.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        in_model(help="single-label, multi-label, score, ranking or tokens. Default: read from MODEL and DATA."),
    ] = None,
    candidate_labels: Annotated[
        list[str] | None,
        in_model(
            metavar="A,B,...",
            help="For an NLI model: its zero-shot answer is the reference. Repeat it for labels with commas.",
        ),
    ] = None,
    hypothesis_template: Annotated[
        str | None, in_model(help='What each candidate label is put into ("This example is {}.").')
    ] = None,
    multi_label: Annotated[bool | None, in_model("--multi-label", help="Judge each candidate label alone.")] = None,
    blocks: Annotated[
        list[str] | None, in_model("--blocks", help="A submodule to exit after; repeat it. Default: found.")
    ] = None,
    tokenizer: Annotated[str | None, in_model(help="A Hugging Face tokenizer, if the model has none.")] = None,
    image_size: Annotated[int | None, in_model(help="The side of the images, in pixels. Default: the model's.")] = None,
    reference_ms: Annotated[
        float | None,
        in_model(help="What a function or a logged answer takes for one input. Default: measured, or 1000."),
    ] = None,
    train: Annotated[
        str | None,
        in_training(help="heads (a classifier's default), joint (the others'), oracle or, for maml, sampled."),
    ] = None,
    epochs: Annotated[
        float | None, in_training(help="Of training. Default: 2; for a solver, 5; for a classifier from scratch, 10.")
    ] = None,
    learning_rate: Annotated[float | None, in_training(help="Of training. Default: the task's own.")] = None,
    snr: Snr = None,
    steps: Annotated[int | None, in_sparse(help="The most steps of a solver (20) or a few-shot learner (10).")] = None,
    sigma: Sigma = None,
    tile: Annotated[
        int | None, in_denoising(help="The greatest side of a denoiser's tiles, which stop singly (256).")
    ] = None,
    ways: Ways = None,
    shots: Shots = None,
    vary: Vary = None,
    backbone: Annotated[str | None, in_few_shot(help="For fewshot: a pretrained Hugging Face image model.")] = None,
    first_order: Annotated[bool, in_few_shot("--first-order", help="For maml: leave out second derivatives.")] = False,
    seed: Annotated[int, in_running(help="The seed of the splits and of training.")] = 0,
    json: Json = False,
) -> None:
    """Find the fastest plan (runtime, precision, exits and students) that can be certified, and save it."""
    options = _set(locals(), "json")
    if candidate_labels and len(candidate_labels) == 1:
        options["candidate_labels"] = candidate_labels[0]
    with reporting(json):
        from haltwise.cli import commands, summary

        show(commands.fit(options), summary.print_fit, json)


@app.command()
def predict(
    folder: Served,
    input: Data,
    out: Annotated[
        Path | None,
        Option(
            help="A .csv, .tsv or .jsonl file; for signals .npy, .npz or .mat; for photos an image or a folder. "
            "Default: CSV on standard output, or NAME-denoised beside the photos."
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Switch the exits off.")] = False,
    batch_size: Annotated[
        int | None, Option(help="Rows per stage at a time. A graph that groups texts by length sizes its own groups.")
    ] = None,
    model: OwnModel = None,
    device: Device = "auto",
    runtime: Runtime = None,
    text: Text = None,
    encoding: Encoding = None,
    depth_map: Annotated[Path | None, Option(help="For a denoiser: save a picture of where the work went.")] = None,
    support: Annotated[Path | None, Option(help="For a few-shot learner: a folder of examples for each class.")] = None,
    audit: Annotated[
        float | None, Option(help="For your own model: run this share of early leavers to the end, and warn of drift.")
    ] = None,
    json: Json = False,
) -> None:
    """Answer each input, in input order: with its class, labels, score, entities, ranking, signal or image."""
    options = _set(locals(), "folder", "input", "model", "device", "runtime", "json")
    with reporting(json):
        from haltwise.cli import deployment

        loading = {"model": model, "device": device, "runtime": runtime}
        report = deployment.predict(folder, input, loading, options | {"inline": json})
        show(report, deployment.print_prediction, json)
        if report.get("unanswered"):
            print(f"Error: {report['error']}", file=sys.stderr)
        if report.get("failed") or report.get("unanswered"):
            raise typer.Exit(USER_MISTAKE)


@app.command()
def serve(
    folder: Served,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        str | None, Option(envvar="HALTWISE_API_KEY", help="Every route but /health then needs it as a bearer token.")
    ] = None,
    audit: Annotated[
        float | None, Option(help="The share of early answers to check against the original (0.01). 0 is none.")
    ] = None,
    on_alarm: Annotated[
        str, Option(help="Once the audit shows that quality has fallen: warn, or full, to answer with the original.")
    ] = "warn",
    take_over: Annotated[
        bool,
        Option("--take-over", help="Replace a server that has this option, and be replaceable. No request is lost."),
    ] = False,
    max_inputs: Annotated[int, Option(min=1, help="The texts, documents or images that a request may hold.")] = 1024,
    max_queue: Annotated[int, Option(min=1, help="The requests that may wait. Further ones get 429.")] = 512,
    max_tokens: Annotated[int, Option(min=1, help="The tokens that the model may read of one request.")] = 2**18,
    function_timeout: Annotated[float, Option(min=0.001, help="Seconds for a call of a student's function.")] = 60,
    max_body_mb: Annotated[float | None, Option(min=0.001, max=1e4, help="Of a request (2; for images, 20).")] = None,
    threads: Annotated[int, Option(min=0, help="For the model. Default: one for each core.")] = 0,
    model: OwnModel = None,
    device: Device = "auto",
    runtime: Runtime = None,
) -> None:
    """Answer over HTTP, with the routes of text-embeddings-inference and Cohere's reranking."""
    options = _set(locals(), "folder", "model", "device", "runtime", "threads")
    with reporting(False):
        from haltwise.cli import deployment

        deployment.serve(folder, {"model": model, "device": device, "runtime": runtime, "threads": threads}, **options)


@app.command()
def evaluate(
    folder: Folder,
    data: Data,
    batch_size: Annotated[list[int] | None, Option(help="A batch size to time; repeat it for several.")] = None,
    report: Annotated[Path | None, Option(help="The HTML file to write. Default: report.html in DIR.")] = None,
    no_labels: NoLabels = False,
    model: OwnModel = None,
    device: Device = "auto",
    runtime: Runtime = None,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    snr: Snr = None,
    sigma: Sigma = None,
    ways: Ways = None,
    shots: Shots = None,
    vary: Vary = None,
    json: Json = False,
) -> None:
    """Measure quality and time against the reference and the best truncation."""
    options = _set(locals(), "folder", "data", "report", "model", "device", "runtime", "json")
    with reporting(json):
        from haltwise.cli import commands, summary

        loading = {"model": model, "device": device, "runtime": runtime}
        show(commands.evaluate(folder, data, report, loading, options), summary.print_fit, json)


@app.command()
def calibrate(
    folder: Folder,
    data: Annotated[Path | None, Argument(help="New calibration data. Default: what DIR keeps of its last.")] = None,
    tolerance: Annotated[float | None, Option(help="The quality that may be lost, as in fit.")] = None,
    budget: Annotated[
        float | None, Option(help="In place of a tolerance: the share of the reference's time to spend, such as 0.5.")
    ] = None,
    confidence: Annotated[float | None, Option(help="Default: that of the present certificate.")] = None,
    out: Annotated[Path | None, Option(help="The folder to save into. Default: DIR.")] = None,
    to_label: Annotated[
        Path | None, Option(help="Write the few rows of DATA whose labels would decide into this table. No attempt.")
    ] = None,
    labels: Labels = None,
    no_labels: NoLabels = False,
    model: OwnModel = None,
    device: Device = "auto",
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    snr: Snr = None,
    sigma: Sigma = None,
    ways: Ways = None,
    shots: Shots = None,
    vary: Vary = None,
    json: Json = False,
) -> None:
    """Certify again without training: for another tolerance, for a budget of time, or on new data.

    With DIR alone, it shows the speed to expect at other tolerances, which costs no attempt.
    """
    options = _set(locals(), "folder", "data", "out", "model", "device", "json")
    with reporting(json):
        from haltwise.cli import commands, summary

        loading = {"model": model, "device": device}
        if to_label:
            show(commands.to_label(folder, data, out, loading, options), summary.print_next, json)
            return
        show(commands.calibrate(folder, data, out, loading, options), summary.print_fit, json)


@app.command()
def export(
    folder: Folder,
    onnx: Annotated[Path, Option(help="The file to write.")],
    int8: Annotated[
        bool,
        Option("--int8", help="With --calibration: calibrate on those data with int8 among the plans, then export."),
    ] = False,
    calibration: Annotated[
        Path | None, Option(help="The data that --int8 calibrates on. Rows that fit trained on are left out.")
    ] = None,
    labels: Labels = None,
    model: OwnModel = None,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    json: Json = False,
) -> None:
    """Write one ONNX file, with stages, heads and policy, that a stock ONNX Runtime session runs."""
    with reporting(json):
        from haltwise.cli import commands, summary

        reading = {"text": text or (), "label": label, "encoding": encoding}
        report = commands.export(
            folder, model, {"onnx": onnx, "int8": int8, "calibration": calibration, "labels": labels, **reading}
        )
        show(report, summary.print_export, json)


@app.command()
def reproduce(
    name: Annotated[str, Argument(help="The experiment, such as sparse or dsn-depth.")],
    preset: Annotated[str, Option(help="smoke (seconds), cpu (an hour), gpu (minutes) or paper (in full).")] = "cpu",
    data: Annotated[Path | None, Option(help="The folder with the experiment's data.")] = None,
    out: Annotated[Path, Option(help="The folder for NAME.json.")] = Path("results"),
    setting: Annotated[str | None, Option(help="For fewshot: another of the paper's settings, such as mini.")] = None,
    workers: Annotated[int, Option(help="Processes that share the experiment's parts, also on one GPU.")] = 1,
    time_limit: Annotated[float | None, Option(metavar="MINUTES", help="Stop after this long, to go on later.")] = None,
    json: Json = False,
) -> None:
    """Run one of the papers' experiments."""
    with reporting(json):
        from haltwise.cli import summary
        from haltwise.papers.experiments import reproduce as experiments

        result = experiments.reproduce(name, preset, data, out, setting, workers, time_limit)
        show(result, summary.print_experiment, json)


def _set(arguments: Mapping[str, object], *others: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in others and value is not None}


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # Windows would write redirected output in its code page, and fail on any other character.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # The server has a way of its own to stop.
    with nullcontext() if sys.argv[1:2] == ["serve"] else tidy_on_signals(), usage_errors_as_json():
        app(prog_name="haltwise")
