"""`ringtable predict`."""

from typing import Any

import click

from ringtable.cli._files import FILE, encoding_option, format_option
from ringtable.recipes.schema import ReadOptions


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, exists=True))
@click.argument("file", type=FILE)
@format_option
@encoding_option
def command(directory: str, file: str, **options: Any) -> None:
    """Score FILE with the model that `ringtable train --save DIR` wrote.

    Prints one number per row: the probability of a click, or the rating. FILE needs no labels.
    """
    from ringtable.recipes.prediction import predict  # loads pyarrow

    given = {name: value for name, value in options.items() if value}
    for predictions in predict(directory, file, ReadOptions(**given)):
        click.echo("\n".join(map("{:.9g}".format, predictions.tolist())))
