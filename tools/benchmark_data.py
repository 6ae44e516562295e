"""Says which of the benchmarks' data sets are missing, where to get them, and how to lay them out.

Our splits of flowers and tiles were drawn at random, so another draw gives slightly other figures.
"""

import argparse
import sys

from harness import SHARED

# A path that the benchmarks read, and how to make it.
SETS = {
    "flowers/test": (
        "Unpack https://storage.googleapis.com/download.tensorflow.org/example_images/"
        "flower_photos.tgz. Scale the photos to a short side of 192 px. Put a quarter of them in "
        "flowers/test/CLASS, and the rest in flowers/train/CLASS."
    ),
    "grocery/labels.csv": (
        "Clone https://github.com/marcusklasson/GroceryStoreDataset. Copy the train and test "
        "folders of its dataset to grocery, scaled to a short side of 192 px. List them in "
        "labels.csv, with the columns path, label (the name of the innermost folder) and split."
    ),
    "tiles/now.csv": (
        "Clone https://github.com/abin24/Magnetic-tile-defect-datasets. (the last dot is part of "
        "the name). Each tile was shot about six times, and the files' numbers tell which photos "
        "show one tile. Leave out the class fray. Put the photos of about 70% of the tiles in "
        "tiles/now/CLASS, and those of the others in tiles/fresh/CLASS. List the first in now.csv, "
        "with the columns path, label and tile."
    ),
    "blood": "Copy the folder BCCD from https://github.com/Shenggan/BCCD_Dataset.",
    "aquarium": (
        "Export Roboflow's public Aquarium data set in YOLO's layout, with its own split. Scale "
        "the photos to a long side of 640 px."
    ),
    "screws": (
        "Clone https://github.com/2Obe/BSData. Take every second image of each series with its "
        "LabelMe file, and scale both to a width of 768 px."
    ),
    "street": (
        "Copy vtest.avi from OpenCV's samples, Anton Milan's PETS2009-S2L1.xml, and "
        "car-detection.mp4 from https://github.com/intel-iot-devkit/sample-videos."
    ),
    "lat_list_densenas_mbv2_xp32": "Copy that file from https://github.com/JaminFong/DenseNAS.",
}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    missing = {name: how for name, how in SETS.items() if not (SHARED / name).exists()}
    for name, how in missing.items():
        print(f"{SHARED / name} is missing. {how}\n")
    print(f"{len(SETS) - len(missing)} of {len(SETS)} are in {SHARED}.")
    print("Fashion-MNIST is downloaded when it is first needed.")
    sys.exit(bool(missing))


if __name__ == "__main__":
    main()
