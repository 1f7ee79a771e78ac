"""The arguments that the commands for event tables share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Files = Annotated[
    list[str],
    Argument(metavar="FILE", help="CSV or TSV files, plain or gzipped; - is standard input."),
]
Modes = Annotated[
    str,
    Option(
        metavar="COL,COL",
        help="The columns of labels. when:hour, when:weekday, when:month and when:1h derive "
        "labels from a column of times.",
    ),
]
Weight = Annotated[str | None, Option(metavar="COL", help="Each row's value.  [default: 1]")]
Rank = Annotated[int, Option(metavar="N", help="How many components to keep.")]
SharedLabels = Annotated[
    bool,
    Option("--shared-labels", help="One set of labels for the first two modes, as in a graph."),
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", readable=False, help="Save the model and its labels."),
]
AsJson = Annotated[bool, Option("--json", help="Print the summary as one JSON object.")]
Top = Annotated[int, Option(metavar="N", min=1, help="How many labels to show for a component.")]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        show_default=False,
        help="With --no-header, columns go by position, from 1.",
    ),
]
TimeFormat = Annotated[
    str | None,
    Option(metavar="PATTERN", help="A strptime pattern, %s or excel, if the file cannot tell."),
]
Separator = Annotated[
    str | None, Option(metavar="CHAR", help="A character, tab or space, if the file cannot tell.")
]
Decimal = Annotated[
    str | None, Option(metavar="CHAR", help="The decimal mark, if the file cannot tell.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Such as cp1252, if the file cannot tell.")
]
BadRows = Annotated[
    Path | None,
    Option(metavar="FILE", readable=False, help="Set unreadable rows aside in this CSV file."),
]
