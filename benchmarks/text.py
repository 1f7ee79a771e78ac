"""Latent semantic indexing of a stream of text: StreamingTruncatedSVD beside gensim's LsiModel.

"docstrings" are the paragraphs of the documentation strings of Python's standard library, NumPy
and SciPy. "wikipedia" is the 250 articles in gensim's test data, in passages of 100 words. Both
sides get the same TF-IDF batches, already in the sparse layout that each wants.
"""

import argparse
import re
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from gensim.models import LsiModel
from gensim.test.utils import datapath
from gensim.utils import FakeDict
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.harness import print_table
from thinstream.sklearn import StreamingTruncatedSVD

PEERS = {"default": {}, "quickest": {"power_iters": 0, "extra_samples": 10}}


def documents(corpus: str) -> list[str]:
    if corpus == "wikipedia":
        words = Path(datapath("head500.noblanks.cor")).read_text("utf-8").split()
        return [" ".join(words[start : start + 100]) for start in range(0, len(words), 100)]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for package in (np, scipy):
        files += sorted(Path(package.__path__[0]).rglob("*.py"))
    strings = (re.findall(r'(?s)"""(.*?)"""', file.read_text("utf-8")) for file in files)
    paragraphs = (part for found in strings for text in found for part in text.split("\n\n"))
    return list(dict.fromkeys(part for part in paragraphs if len(part.split()) >= 15))


def error(rows: Any, components: Any) -> float:
    return float(np.sqrt(1 - np.sum((rows @ components.T) ** 2) / np.sum(rows.data**2)))


def lines(options: argparse.Namespace) -> Iterator[list[object]]:
    clock = time.process_time if options.cpu_time else time.perf_counter
    for corpus in options.corpora:
        vectoriser = TfidfVectorizer(token_pattern="[a-z]{3,}", stop_words="english", min_df=2)
        rows = vectoriser.fit_transform(documents(corpus))
        StreamingTruncatedSVD(2).fit(rows[:50])  # loads the compiled code
        for rank in options.ranks:
            for size in options.batches:
                batches = [rows[start : start + size] for start in range(0, rows.shape[0], size)]
                start, ours = clock(), StreamingTruncatedSVD(rank)
                for batch in batches:
                    components = ours.partial_fit(batch).components_
                elapsed = clock() - start
                line = [f"{corpus}, {rows.shape[0]:,} x {rows.shape[1]:,}", rank, f"{size:,}"]
                line += [f"{elapsed:.2f} s, {error(rows, components):.5f}"]
                for settings in PEERS.values():
                    peer = LsiModel(None, rank, FakeDict(rows.shape[1]), **settings)
                    start = clock()
                    for batch in batches:
                        peer.add_documents(batch.T)
                    ratio = (clock() - start) / elapsed
                    line += [f"{ratio:.1f}x as long, {error(rows, peer.projection.u.T):.5f}"]
                yield line


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpora = ["docstrings", "wikipedia"]
    parser.add_argument("--corpora", nargs="+", choices=corpora, default=corpora)
    parser.add_argument("--ranks", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--batches", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    header = ["corpus", "rank", "batch", "time, error", *(f"gensim, {name}" for name in PEERS)]
    print_table(header, lines(parser.parse_args(argv)))
