"""Write the bundled sample: the first 800 training and 200 test images of each class."""

import argparse
import gzip
from pathlib import Path

import numpy as np

from densenas.search import load_data

FOLDER = Path(__file__).parents[1] / "packages/data/src/densenas/data/sample"


def write_idx(path, values):
    header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes(), mtime=0))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    data = load_data("fashion-mnist")
    for name, images, count in (("train", data.train, 800), ("t10k", data.test, 200)):
        firsts = [np.flatnonzero(images.labels == label)[:count] for label in range(10)]
        chosen = np.sort(np.concatenate(firsts))
        write_idx(FOLDER / f"{name}-images-idx3-ubyte.gz", images.store.pixels[chosen, :, :, 0])
        write_idx(FOLDER / f"{name}-labels-idx1-ubyte.gz", images.labels[chosen])


if __name__ == "__main__":
    main()
