"""`ringtable export`."""

import tempfile
from pathlib import Path

import click

from ringtable.cli._listing import printable
from ringtable.tables.checkpoints.exporting import export_table
from ringtable.tables.checkpoints.reading import opened


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("output", type=click.Path(path_type=Path, file_okay=False))
@click.option("--table", "chosen", metavar="NAME", multiple=True, help="Export only this table. May be repeated.")
def command(directory: Path, output: Path, chosen: tuple[str, ...]) -> None:
    """Write the tables of the newest checkpoint in DIRECTORY as plain NumPy files in the folder OUTPUT.

    Each table gives NAME.ids.npy, sorted, and NAME.weights.npy, whose row i belongs to ids[i] and is float32. Read them
    with numpy.load; torch.nn.Embedding.from_pretrained takes the weights.
    """
    with opened(directory) as checkpoint:
        if unknown := [name for name in chosen if name not in checkpoint.tables]:
            raise click.UsageError(f"{checkpoint.folder} has no table {unknown[0]!r}, only {list(checkpoint.tables)}.")
        output.mkdir(parents=True, exist_ok=True)
        # Nothing in OUTPUT is replaced until every table has been read and written.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as aside:
            for name in chosen or checkpoint.tables:
                export_table(checkpoint, name, Path(aside))
            for file in sorted(Path(aside).iterdir()):
                click.echo(printable(str(file.replace(output / file.name))))
