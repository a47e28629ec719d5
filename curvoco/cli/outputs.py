"""The tables that commands print, and the files that they write."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import curvoco as cv
from curvoco.cli.process import print_text
from curvoco.results.output_set import OutputConflict, OutputSet, create_tag

RESULT, SUMMARY, FIGURE, DIFFERENCES = "result.nc", "summary.csv", "regret.png", "differences.csv"


class Outputs:
    """The files of a command that computes for a long time, checked before it starts."""

    def __init__(
        self, directory: Path, names: Sequence[str], experiment: str, *, overwrite: bool
    ) -> None:
        self._directory, self._names, self._experiment = directory, names, experiment
        self._overwrite = overwrite
        self._files = OutputSet(directory, names, experiment, overwrite=overwrite)

    def report_result(self, result: Any) -> None:
        """Write and print the result of `simulate` or `estimate`."""
        from curvoco.results.netcdf import write_netcdf
        from curvoco.results.table import write_csv

        summary = cv.summary(result)
        level = f"with {100 * result.attrs['confidence']:g}% intervals"
        seeds = f" over {result.sizes['seed']} seeds" if "seed" in result.dims else ""
        narrow = summary.drop(columns=summary.filter(regex="_lower|_upper").columns)
        tables = [summary]
        lines = [f"Mean {result.attrs['regret']} regret{seeds}, {level}", _format_table(narrow)]
        if DIFFERENCES in self._names:
            tables.append(cv.compare(result))
            lines += [f"Differences on the same draws, {level}", _format_table(tables[-1])]

        def write(files: OutputSet) -> None:
            with files.write(self._find_obsolete_differences()) as drafts:
                by_name = dict(zip(self._names, drafts, strict=True))
                for name, table in zip((SUMMARY, DIFFERENCES), tables, strict=False):
                    write_csv(table, by_name[name])
                manifest = create_tag(_identify_result(result).encode())
                _save_figure(cv.plot.regret, result, by_name[FIGURE], manifest)
                write_netcdf(result, by_name[RESULT], files.create_manifest(drafts))

        self._write_and_print(write, "\n".join(lines))

    def report_costs(self, table: Any) -> None:
        """Write and print the table of `projection_costs`. The figure is the first of the names."""
        from curvoco.results.table import write_csv

        def write(files: OutputSet) -> None:
            with files.write() as drafts:
                write_csv(table.set_index("set"), drafts[1])
                manifest = files.create_manifest(drafts)
                _save_figure(cv.plot.projection_costs, table, drafts[0], manifest)

        self._write_and_print(write, table.to_string(index=False, float_format="{:.3g}".format))

    def _write_and_print(self, write: Callable[[OutputSet], None], text: str) -> None:
        """Print `text` after the files are written, and also if they cannot be."""
        try:
            write(self._files)
        except OutputConflict:
            directory = Path(tempfile.mkdtemp(prefix="run-", dir=self._directory.expanduser()))
            write(OutputSet(directory, self._names, self._experiment, overwrite=False))
            raise ValueError(
                f"other files were written to {self._directory} during this run, so its own "
                f"files are in {directory}"
            ) from None
        finally:
            print_text(text)
        print_text(f"Wrote {', '.join(self._names)} to {self._directory}")

    def _find_obsolete_differences(self) -> list[Path]:
        """The replaced experiment's table would pass for this one's. A user's own file stays."""
        path = self._directory.expanduser() / DIFFERENCES
        is_unused = self._overwrite and DIFFERENCES not in self._names and path.is_file()
        return [path] if is_unused and path.read_bytes().startswith(b"learner,versus,") else []


def write_regret_figure(result: Any, path: Path, *, overwrite: bool) -> None:
    files = OutputSet(path.parent, [path.name], _identify_result(result), overwrite=overwrite)
    with files.write() as drafts:
        _save_figure(cv.plot.regret, result, drafts[0], files.create_manifest(drafts))


def _identify_result(result: Any) -> str:
    return str(result.attrs.get("experiment"))


def _format_table(table: Any) -> str:
    return table.reset_index().to_string(index=False, float_format="{:.5g}".format)


def _save_figure(plot: Callable[[Any], Any], subject: Any, path: Path, manifest: str) -> None:
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    figure = plot(subject)
    try:
        figure.savefig(path, dpi=150, metadata={"Keywords": manifest})
    finally:
        plt.close(figure)
