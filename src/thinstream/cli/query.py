"""`thinstream query`."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from thinstream.cli import options
from thinstream.cli.printing import say, say_json, say_table
from thinstream.errors import InputError


def query(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A saved model.")],
    component: Annotated[
        int | None, Option(metavar="N", help="List this component's strongest members.")
    ] = None,
    similar: Annotated[
        str | None, Option(metavar="LABEL", help="List the labels that behave most like this one.")
    ] = None,
    partners: Annotated[
        str | None, Option(metavar="LABEL", help="List this label's likeliest partners.")
    ] = None,
    mode: Annotated[
        str | None,
        Option(metavar="COL", help="The mode of LABEL.  [default: the first that has it]"),
    ] = None,
    among: Annotated[
        str | None,
        Option(metavar="COL", help="The mode of the partners.  [default: the first other]"),
    ] = None,
    new: Annotated[bool, Option("--new", help="Only partners that LABEL has not met.")] = False,
    top: Annotated[int, Option(metavar="N", min=1, help="How many labels to list.")] = 10,
    as_json: options.AsJson = False,
) -> None:
    """Ask a saved model about a component or a label.

    Example: thinstream query net.thin --similar 10.0.0.7 --mode src
    """
    if [component, similar, partners].count(None) != 2:
        raise InputError("give one of --component, --similar and --partners")
    if partners is None and (among or new):
        raise InputError("--among and --new go with --partners")
    stream = _load_stream(file)
    if component is not None:
        lists = stream.members(component, top)
        if mode is not None:
            name = stream.modes[stream._mode(mode)]
            lists = {name: lists.get(name, [])}
        title, measure = f"The strongest members of component {component}", "loading"
    else:
        label = partners if similar is None else similar
        own = _home(stream, label) if mode is None else stream._mode(mode)
        if similar is not None:
            lists = {stream.modes[own]: stream.similar(own, label, top)}
            title, measure = f"Most like {stream.modes[own]} {label}", "similarity"
        else:
            found = stream.partners(own, label, top, among=among, new=new)
            lists = {stream.modes[int(own == 0) if among is None else stream._mode(among)]: found}
            title = f"The likeliest {'new ' * new}partners of {stream.modes[own]} {label}"
            measure = "expected"
    if as_json:
        say_json({n: [{"label": a, measure: b} for a, b in each] for n, each in lists.items()})
    elif not any(lists.values()):
        say(f"{title}: the components say nothing of that; a higher --rank may.")
    else:
        say(f"{title}:")
        for name, matches in lists.items():
            say()
            shown = [(a, f"{b:,.0f}" if abs(b) >= 1000 else f"{b:.4g}") for a, b in matches]
            say_table([(name, measure), *shown], "<>")


def _load_stream(file: Path) -> Any:
    from thinstream.archive.log import is_run
    from thinstream.persistence import load

    if is_run(file) or not hasattr(stream := load(file), "schema"):
        raise InputError(f"{file} has no labels; query takes what svd, tucker and cp save")
    return stream


def _home(stream: Any, label: str | None) -> int:
    for mode in range(len(stream.modes)):
        if stream.ids(mode, [label])[0] >= 0:
            return mode
    known = (str(each) for mode in stream.modes for each in stream.labels(mode) if each)
    alike = list(islice((each for each in known if str(label).lower() in each.lower()), 5))
    hint = f"; there is {', '.join(map(repr, alike))}" if alike else ""
    raise InputError(f"there is no label {label!r} in {' or '.join(stream.modes)}{hint}")
