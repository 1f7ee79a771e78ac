"""Latent semantic indexing of a stream of text: StreamingTruncatedSVD beside gensim's LsiModel.

"docstrings" are the paragraphs of the documentation strings of Python's standard library, NumPy
and SciPy. "wikipedia" is the 250 articles in gensim's test data, in passages of 100 words. Both
sides get the same TF-IDF batches, already in the sparse layout that each wants. Times are CPU
seconds on one thread. gensim has no build for Python 3.14, so it runs in an environment of its own.
"""

import argparse
import json
import re
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.harness import print_table
from thinstream.sklearn import StreamingTruncatedSVD

PEERS = {"default": {}, "quickest": {"power_iters": 0, "extra_samples": 10}}


def gensim(python: str, *arguments: object) -> Any:
    script = Path(__file__).with_name("text_gensim.py")
    return json.loads(subprocess.check_output([python, "-P", script, json.dumps(arguments)]))


def documents(corpus: str, python: str) -> list[str]:
    if corpus == "wikipedia":
        words = Path(gensim(python)).read_text("utf-8").split()
        return [" ".join(words[start : start + 100]) for start in range(0, len(words), 100)]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for package in (np, scipy):
        files += sorted(Path(package.__path__[0]).rglob("*.py"))
    strings = (re.findall(r'(?s)"""(.*?)"""', file.read_text("utf-8")) for file in files)
    paragraphs = (part for found in strings for text in found for part in text.split("\n\n"))
    return list(dict.fromkeys(part for part in paragraphs if len(part.split()) >= 15))


def error(rows: Any, captured: float) -> str:
    return f"{np.sqrt(1 - captured / np.sum(rows.data**2)):.5f}"


def lines(options: argparse.Namespace, path: str) -> Iterator[list[object]]:
    clock = time.process_time
    for corpus in options.corpora:
        vectoriser = TfidfVectorizer(token_pattern="[a-z]{3,}", stop_words="english", min_df=2)
        rows = vectoriser.fit_transform(documents(corpus, options.python))
        sparse.save_npz(path, rows)
        StreamingTruncatedSVD(2).fit(rows[:50])  # loads the compiled code
        for rank in options.ranks:
            for size in options.batches:
                batches = [rows[start : start + size] for start in range(0, rows.shape[0], size)]
                start, ours = clock(), StreamingTruncatedSVD(rank)
                for batch in batches:
                    components = ours.partial_fit(batch).components_
                elapsed = clock() - start
                line = [f"{corpus}, {rows.shape[0]:,} x {rows.shape[1]:,}", rank, f"{size:,}"]
                line += [f"{elapsed:.2f} s, {error(rows, np.sum((rows @ components.T) ** 2))}"]
                for settings in PEERS.values():
                    took, captured = gensim(options.python, path, rank, size, settings)
                    line += [f"{took / elapsed:.1f}x as long, {error(rows, captured)}"]
                yield line


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpora = ["docstrings", "wikipedia"]
    parser.add_argument("--corpora", nargs="+", choices=corpora, default=corpora)
    parser.add_argument("--ranks", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--batches", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--python", required=True, help="an interpreter that has gensim")
    header = ["corpus", "rank", "batch", "time, error", *(f"gensim, {name}" for name in PEERS)]
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, lines(parser.parse_args(argv), f"{folder}/rows.npz"))
