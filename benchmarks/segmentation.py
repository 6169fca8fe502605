"""The U-Net against Otsu's threshold on the nuclei, every fourth image held out. Needs PYROMETER_DATA."""

import os
from pathlib import Path
from time import process_time

import pyrometer as pmr
from pyrometer.data.images import read_pictures

pictures = read_pictures(Path(os.environ["PYROMETER_DATA"]) / "segmentation/dsb2018_nuclei")
train, test = [each for i, each in enumerate(pictures) if i % 4 != 3], pictures[3::4]
problem, began = pmr.scenario("segmentation", train), process_time()
fit = pmr.fit(problem, seed=0)
print(f"{fit.seconds:.0f} s ({process_time() - began:.0f} of CPU): {fit.diagnostics}")
print(fit.evaluate(test).round(4).to_string())
print(f"Otsu's iou {problem.scenario.baseline(train, test).scores.iou:.4f}")
