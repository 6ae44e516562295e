"""Other people's detectors: their scores, and a run that learns from one and an unlabelled video.

The student is scored on the published boxes of street's test frames, which it never saw.
"""

import argparse
import json

import cv2
from bench_detection import run_row, street
from harness import RESULTS, SHARED, WORK, Results, densenas, pick

FOLDER, DETECTORS = WORK / "teachers", SHARED / "detectors"
FILES = "yolox_nano", "yolov5n", "yolo11n_int8", "yolo26n_int8"
TEACHER, CARS = DETECTORS / "yolox_nano.onnx", SHARED / "street" / "car-detection.mp4"
# Seen from above, a car is a phone to all of these files.
CAR = "car=car+cell phone+bus"


def student_row(name, video, keep, budget_ms, seed):
    flags = ["--data", video, "--teacher", TEACHER, "--keep", keep, "--target-ms", budget_ms]
    row = run_row([*flags, "--seed", seed], run := FOLDER / name)
    row["agreement_map50"] = row.pop("map50")
    row["teacher_ms"] = json.loads((run / "rival.json").read_text())["measured_ms"]
    if keep == "person":
        row |= pick(densenas("search", "eval", run, "--data", street() / "labelled"), "map50")
    return row


def long_video(minutes):
    """The car park, over and over, at 12.5 frames a second."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    if (path := FOLDER / f"{minutes}-minutes.avi").exists():
        return path
    source, frames = cv2.VideoCapture(str(CARS)), []
    while (frame := source.read()[1]) is not None:
        frames.append(frame)
    video = cv2.VideoWriter(
        str(path), cv2.VideoWriter_fourcc(*"XVID"), 12.5, frames[0].shape[1::-1]
    )
    for number in range(round(60 * 12.5 * minutes)):
        video.write(frames[number % len(frames)])
    video.release()
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["files", "street", "cars", "hour"]
    parser.add_argument("--cases", nargs="*", choices=cases, default=cases)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--target-ms", type=float, default=0.6)
    parser.add_argument("--out", default=RESULTS / "teachers.json")
    arguments = parser.parse_args()
    results, cases = Results(arguments.out), arguments.cases
    for name in FILES * ("files" in cases):
        flags = DETECTORS / f"{name}.onnx", "--data", street() / "labelled"
        results.record(name, pick(densenas("search", "eval", *flags), "map50", "images"))
    videos = {"street": (street() / "unlabelled" / "camera.avi", "person"), "cars": (CARS, CAR)}
    for case, seed in ((c, seed) for c in videos if c in cases for seed in arguments.seeds):
        if (name := f"{case}-{arguments.target_ms:g}-{seed}") not in results:
            results.record(name, student_row(name, *videos[case], arguments.target_ms, seed))
    for minutes in (6, 60) * ("hour" in cases):
        if (name := f"labelling {minutes} minutes") not in results:
            flags = ["--teacher", TEACHER, "--keep", CAR, "--out", FOLDER / name]
            row = densenas("label", long_video(minutes), *flags)
            results.record(name, pick(row, "images", "seconds", "peak_mb"))


if __name__ == "__main__":
    main()
