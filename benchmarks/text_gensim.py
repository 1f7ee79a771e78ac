"""The peer's side of text.py, run as a script by a Python that gensim has a build for."""

import json
import sys
import time

import numpy as np
from gensim.models import LsiModel
from gensim.test.utils import datapath
from gensim.utils import FakeDict
from scipy import sparse


def _fit(path, rank, size, settings):
    rows = sparse.csr_matrix(sparse.load_npz(path))
    batches = [rows[start : start + size].T for start in range(0, rows.shape[0], size)]
    model, start = LsiModel(None, rank, FakeDict(rows.shape[1]), **settings), time.process_time()
    for batch in batches:
        model.add_documents(batch)
    return time.process_time() - start, float(np.sum((rows @ model.projection.u) ** 2))


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    print(json.dumps(_fit(*arguments) if arguments else datapath("head500.noblanks.cor")))
