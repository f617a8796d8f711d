"""The options with which `train` and `predict` describe an input file."""

import codecs
import io

import click

FILE = click.Path(dir_okay=False, exists=True)


def _check_encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is None:
        return None
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError as error:
        raise click.BadParameter(f"{name!r} is not a text encoding. Try utf-8, utf-16 or cp1252.") from error
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


format_option = click.option(
    "--format",
    type=click.Choice(["auto", "csv", "criteo", "libfm", "libffm", "movielens", "parquet"]),
    help="csv covers any separator.  [default: auto]",
)
encoding_option = click.option("--encoding", callback=_check_encoding, help="Of a text file.  [default: utf-8]")
