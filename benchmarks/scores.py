"""ROC-AUC of the command's --scores beside two counters, and what the scores cost.

The constants of the score were fitted on other seeds of the streams marked "fitted", and on DARPA.
"""

import argparse
import gzip
import io
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import score_streams as made
from benchmarks.flows import flows
from benchmarks.harness import DATA, print_table, seconds
from thinstream.cli import app


def auc(truth, scores):
    normal, odd = np.sort(scores[~truth]), scores[truth]
    return (normal.searchsorted(odd) + normal.searchsorted(odd, "right")).mean() / 2 / len(normal)


def counters(coords, ticks):
    """The running count of all events in the tick, and of the event's cell."""
    frame = pd.DataFrame(coords).assign(tick=ticks)
    return [frame.groupby(by).cumcount().to_numpy() for by in ("tick", list(frame.columns))]


def command_scores(folder, coords, times, arguments):
    names = list("abcd"[: coords.shape[1]])
    pd.DataFrame(coords, columns=names).assign(t=times).to_parquet(folder / "in.parquet")
    kind, *options = arguments.split()
    files = [str(folder / "in.parquet"), "--scores", str(folder / "scores.csv")]
    with redirect_stdout(io.StringIO()):
        if app.run([kind, *files, "--modes", ",".join(names), *options]):
            sys.exit(f"thinstream {arguments} failed")
    return pd.read_csv(folder / "scores.csv", engine="pyarrow")["score"].to_numpy()


def coded(frame, modes, times):
    """One set of ids for all modes, so that a reply is still a reply."""
    ids = pd.factorize(pd.concat([frame[mode].astype(object) for mode in modes]))[0]
    return ids.reshape(len(modes), -1).T, np.asarray(times, float)


def unix(texts, pattern=None):
    times = pd.to_datetime(texts, format=pattern, errors="coerce")
    return (times - pd.Timestamp(0)).dt.total_seconds()


def planted_cases(college):
    """(name, fitted, a function of the seed, arguments)."""
    frame = pd.read_csv(DATA / "streams/email-Eu-core-temporal.txt.gz", sep=" ", header=None)
    email = coded(frame, [0, 1], frame[2])
    frame = pd.read_csv(DATA / "counts/chicago_crime_2012_2018.csv.gz").dropna()[-200_000:]
    frame["hour"] = frame.timestamp.str[11:13]
    crimes = coded(frame, ["community_area", "primary_type", "hour"], unix(frame.timestamp))
    ports = np.random.default_rng(0).zipf(1.3, len(email[0])) % 60_000
    svd = "svd --time t"

    def blocks(stream, **options):
        return lambda seed: made.blocks(*stream, seed, **options)

    yield "email-Eu, 60 of 400 on 3 x 5", True, blocks(email), svd
    yield "the same, without --time", True, blocks(email), "svd"
    yield "the same, --half-life of a day", False, blocks(email), f"{svd} --half-life 86400"
    yield "the same, cp by the day", False, blocks(email), "cp --time t --every 86400"
    with_ports = np.column_stack([email[0], ports]), email[1]
    yield "the same, and a random third mode", False, blocks(with_ports), "tucker --rank 4,4,4"
    yield "forum, generated", True, lambda seed: blocks(made.forum(seed=seed))(seed), svd
    yield "board, generated", True, lambda seed: blocks(made.board(seed=seed))(seed), svd
    streams = {"email-Eu": email, "forum": made.forum(seed=99)}
    if college:
        frame = pd.read_csv(college)
        streams["CollegeMsg"] = coded(frame, frame.columns[:2], unix(frame.iloc[:, 2], "mixed"))
        yield "CollegeMsg", True, blocks(streams["CollegeMsg"]), svd
    for name, stream in streams.items():
        yield f"{name}, popular labels", True, blocks(stream, draw="popular"), svd
        for sides, moved, among in (((2, 2), 20, 400), ((3, 5), 60, 60), ((10, 10), 300, 1000)):
            case = blocks(stream, sides=sides, moved=moved, among=among, count=10)
            yield f"{name}, {moved} of {among} on {sides[0]} x {sides[1]}", False, case, svd
    yield "email-Eu, a stranger scans 40", True, blocks(email, sides=(1, 40), draw="new"), svd
    yield "email-Eu, floods of 500", True, lambda seed: made.floods(*email, seed), svd
    yield "communities, single strays", True, lambda seed: made.communities(seed=seed), svd
    daily = "cp --time t --every 86400"
    yield "Chicago 2018 by hour, 3 x 5", False, blocks(crimes), daily
    yield "Chicago 2018, floods of 30", False, lambda seed: made.floods(*crimes, seed, 30), daily


def labelled_cases():
    frame = pd.read_csv(DATA / "streams/darpa1998.csv.gz", header=None, engine="pyarrow")
    frame = frame.assign(t=unix(frame[2], "%m/%d/%Y-%H:%M")).dropna()
    darpa = *coded(frame, [0, 1], frame.t), (frame[3] != "-").to_numpy()
    yield "DARPA", True, darpa, "svd --time t"
    yield "DARPA, without --time", True, darpa, "svd"
    yield "DARPA, --half-life of an hour", False, darpa, "svd --time t --half-life 3600"
    frame = pd.read_csv(DATA / "formats/zeek_conn_labeled.log", sep="\t", comment="#", header=None)
    zeek = *coded(frame, [2, 4, 5], frame[0]), (frame[21] == "Malicious").to_numpy()
    yield "CTU-SME-11 Zeek log", True, zeek, "tucker --time t --rank 2,2,2"


def measured(folder, stream, arguments, tick):
    coords, times, truth = stream
    scores = command_scores(folder, coords, times, arguments)
    return [auc(truth, each) for each in (scores, *counters(coords, times // tick))]


def accuracy(folder, options):
    def lines():
        for name, fitted, case, arguments in planted_cases(options.college):
            if options.only in name:
                seeds = range(100, 100 + options.seeds)
                found = np.array([measured(folder, case(seed), arguments, 3600) for seed in seeds])
                score, *others = (f"{value:.3f}" for value in found.mean(axis=0))
                yield name, "fitted" * fitted, f"{score} ({found[:, 0].min():.3f})", *others

    print_table(
        ["stream", "", "score: mean (least)", "all in the hour", "cell in the hour"], lines()
    )


def labelled(folder, options):
    rows = (
        (name, "fitted" * fitted, *(f"{x:.4f}" for x in measured(folder, stream, arguments, 60)))
        for name, fitted, stream, arguments in labelled_cases()
    )
    print_table(["stream", "", "score", "all in the minute", "cell in the minute"], rows)


def cost(folder, options):
    plain = folder / "darpa.csv"
    with gzip.open(DATA / "streams/darpa1998.csv.gz") as lines:
        plain.write_bytes(b"".join(line for line in lines if b"07/32/" not in line))
    crimes = "community_area,primary_type,timestamp:hour --time timestamp --every 1d --bad-rows bad"
    pd.DataFrame(flows()).to_csv(folder / "flows.csv", index=False, header=False)
    email = DATA / "streams/email-Eu-core-temporal.txt.gz"
    runs = {
        "flows.py, svd": "svd flows.csv --no-header --modes 1,2",
        "DARPA, svd": f"svd {plain} --no-header --modes 1,2 --time 3",
        "DARPA, svd without --time": f"svd {plain} --no-header --modes 1,2",
        "email-Eu, svd": f"svd {email} --no-header --modes 1,2",
        "Chicago, cp": f"cp {DATA}/counts/chicago_crime_2012_2018.csv.gz --modes {crimes}",
    }

    def timed(arguments):
        command = [sys.executable, "-m", "thinstream", *arguments.split(), "-o", "model.thin"]
        return seconds(
            lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True),
            options.repeats,
        )

    def lines():
        for name, arguments in runs.items():
            without, scored = timed(arguments), timed(f"{arguments} --scores scores.csv")
            yield name, f"{without:.2f}", f"{scored:.2f}", f"{scored / without:.2f}"

    print_table(["run", "seconds", "with --scores", "ratio"], lines())


def main(argv):
    parts = {"planted": accuracy, "labelled": labelled, "cost": cost}
    parser = argparse.ArgumentParser(prog="python -m benchmarks scores", description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=2, help="of each timed run")
    parser.add_argument("--only", default="", help="planted streams with this in their name")
    parser.add_argument("--college", type=Path, help="SNAP's CollegeMsg as CSV: from, to, date")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        for part in [parts[options.part]] if options.part else parts.values():
            part(Path(folder), options)
