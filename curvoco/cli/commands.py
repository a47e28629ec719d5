"""The commands. Heavy imports wait until one runs, so that help is instant."""

import contextlib
import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import curvoco as cv
from curvoco.base.signals import trap_sigterm
from curvoco.cli.compilation_cache import use_compilation_cache
from curvoco.cli.outputs import DIFFERENCES, FIGURE, RESULT, SUMMARY, Outputs, write_regret_figure
from curvoco.cli.process import FAILED, ending_at_once, plain_messages, print_text

app = typer.Typer(
    help="A batched simulator for online convex optimization.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_RESUME = "run the same again to resume"
_COST_OUTPUTS = ("projections.png", "projections.csv")
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that are not from this experiment.")
]


@app.command()
def run(
    experiment: Annotated[str, typer.Argument(help="A TOML file or a built-in name.")] = "ellipse",
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("curvoco-results"),
    overwrite: _Overwrite = False,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A folder to save progress in, and to resume from.")
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(envvar="JAX_COORDINATOR_ADDRESS", help="HOST:PORT of a cluster's process 0."),
    ] = None,
    num_processes: Annotated[
        int | None, typer.Option(envvar="JAX_NUM_PROCESSES", help="The size of the cluster.")
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(envvar="JAX_PROCESS_ID", help="This one's index in it, from 0.")
    ] = None,
) -> None:
    """Run an experiment, print its summary, and write result.nc, summary.csv and regret.png.

    A file with rtol or atol in place of seeds runs to that precision, and with several learners
    also writes differences.csv.

    In a cluster, or under SLURM's srun, all processes run it together and process 0 writes.
    """
    advice = _RESUME if checkpoint else "with --checkpoint DIR, a fixed number of seeds resumes"
    with ending_at_once(advice), plain_messages(), contextlib.ExitStack() as stack:
        stack.enter_context(use_compilation_cache())
        from curvoco.engine import cluster

        writes = cluster.join(coordinator, num_processes, process_id) == 0
        stack.enter_context(trap_sigterm())  # not before: no Python handler runs while JAX joins
        with cluster.together() as peers:
            arguments = cv.experiment.read(_experiment_file(experiment))
            if checkpoint is not None:
                arguments["checkpoint"] = checkpoint
            call, learners = cv.experiment.call_for(arguments), arguments["learners"]
            compared = (
                call is cv.estimate and isinstance(learners, list | dict) and len(learners) > 1
            )
            if writes:
                names = [RESULT, SUMMARY, FIGURE, *[DIFFERENCES] * compared]
                identity = cv.experiment.serialize_arguments(arguments)
                outputs = Outputs(out, names, identity, overwrite=overwrite)
            peers.meet()
        if not writes:
            warnings.filterwarnings("ignore", "learner .* (turned|saw|chose|may|did|met) ")
        result = call(**arguments)
        with cluster.together() as peers:
            if writes:
                outputs.report_result(result)
            peers.meet()
    if result["non_finite"].any():
        raise typer.Exit(FAILED)


@app.command()
def plot(
    result: Annotated[
        Path, typer.Argument(help="A result, the folder that run wrote, or a checkpoint.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A .png, .pdf or .svg file, or a folder. [default: beside the result]"),
    ] = None,
    overwrite: _Overwrite = False,
) -> None:
    """Draw the regret curves of a saved result."""
    with plain_messages():
        result = result / RESULT if (result / RESULT).exists() else result
        loaded = cv.load(result)
        picture = out or (result if result.is_dir() else result.with_suffix(".png"))
        if picture.is_dir() or not picture.suffix:
            picture /= FIGURE
        if picture.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"--out must be a .png, .pdf or .svg file, or a folder, got {picture}")
        write_regret_figure(loaded, picture, overwrite=overwrite)
        print_text(f"Wrote {picture}")


@app.command()
def paper(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Claims, such as thm9 or table1. [default: all]"),
    ] = None,
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Fewer seeds and rounds, which may leave some undecided."),
    ] = False,
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("curvoco-paper"),
    seed: Annotated[int, typer.Option(help="Chooses the draws.")] = 0,
    overwrite: _Overwrite = False,
) -> None:
    """Test the paper's claims, and write index.html, verdicts.csv, the figures and the results.

    The exit status is 1 only if a claim fails. The same command resumes an interrupted run.
    """
    with ending_at_once(_RESUME), plain_messages(), use_compilation_cache(), trap_sigterm():
        verdicts = cv.paper.run(names or (), quick=quick, out=out, seed=seed, overwrite=overwrite)
        print_text(verdicts[["name", "verdict"]].to_string(index=False))
        print_text(f"Wrote the report to {out / 'index.html'}")
    if (verdicts["verdict"] == "failed").any():
        raise typer.Exit(FAILED)


def _several(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


@app.command()
def projections(
    sets: Annotated[
        list[str] | None,
        _several(
            "--set",
            "NAME",
            "ball, ellipsoid, l1, lp, box, simplex, polytope, nuclear, spectral or truncated. "
            "[default: all]",
        ),
    ] = None,
    dims: Annotated[
        list[str] | None, _several("--dim", "N", "The entries of a point. [default: 2,16]")
    ] = None,
    batches: Annotated[
        list[str] | None, _several("--batch", "N", "The points in a call. [default: 256]")
    ] = None,
    dtypes: Annotated[
        list[str] | None, _several("--dtype", "NAME", "float32 or float64. [default: float32]")
    ] = None,
    operations: Annotated[
        list[str] | None,
        _several("--operation", "NAME", "project, metric, linear or gradient. [default: all]"),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("curvoco-results"),
    overwrite: _Overwrite = False,
) -> None:
    """Measure the time and error of projections, and write projections.csv and projections.png.

    To give an option several values, repeat it or separate them with commas.
    """
    with ending_at_once("one --set or --dim at a time is quicker"), plain_messages():
        named = {"sets": sets, "dtypes": dtypes, "operations": operations}
        counted = {"dims": dims, "batches": batches}
        arguments: dict[str, Any] = {key: _split(texts) for key, texts in named.items() if texts}
        arguments |= {
            key: [*map(_number, _split(texts))] for key, texts in counted.items() if texts
        }
        outputs = Outputs(out, _COST_OUTPUTS, repr(arguments).casefold(), overwrite=overwrite)
        outputs.report_costs(table := cv.projection_costs(**arguments))
    if table["error"].isna().any():
        print_text("warning: where the error is NaN, an answer was not finite", err=True)
        raise typer.Exit(FAILED)


@app.command("list")
def list_kinds() -> None:
    """List the kinds that an experiment file may name, and the built-in experiments."""
    titles = {"domain": "Sets", "env": "Environments", "attack": "Attacks", "learners": "Learners"}
    for key, kinds in cv.experiment.KINDS.items():
        print_text(f"{titles[key]} ({key})")
        for name, cls in kinds.items():
            parameters = inspect.signature(cls).parameters.values()
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
            print_text(f"  {name}{bare}\n      {(cls.__doc__ or '').splitlines()[0]}")
    print_text("Built-in experiments")
    for name, path in cv.experiment.BUILT_IN.items():
        print_text(
            f"  {name}\n      {path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}"
        )


def _experiment_file(name: str) -> Path:
    from curvoco.base.checks import one_of

    path, built_in = Path(name).expanduser(), cv.experiment.BUILT_IN
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    return built_in[one_of("experiment", name, built_in)]


def _split(texts: Iterable[str]) -> list[str]:
    return [word for text in texts for word in text.replace(",", " ").split()]


def _number(word: str) -> int | float | str:
    """The number that a word spells, or else the word, for the library to refuse by name."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    return word
