"""Times ehrpipe's loader on a prepared folder, by the same clock as the peers' loaders.

python benchmarks/load_ehrpipe.py OUT
"""

import sys

from peers.loader_rate import BATCH_SIZE, print_rate

from ehrpipe import open_run

if __name__ == "__main__":
    loader = open_run(sys.argv[1]).batches("train", batch_size=BATCH_SIZE, shuffle=True)
    print_rate(loader, lambda batch: len(batch.codes))
