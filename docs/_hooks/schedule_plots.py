"""Plot the schedules that docs/schedules.md defines, from that page's own code."""

import io
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from mkdocs.structure.files import File


def on_files(files, config):
    page = Path(config.docs_dir, "schedules.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)

    figure, steps = Figure(figsize=(9, 8), layout="constrained"), np.arange(1001)
    panels = figure.subplots(4, 3, sharex=True, sharey=True).ravel()
    for axes, schedule in zip(panels, namespace["gallery"], strict=True):
        axes.plot(steps, schedule(steps))
        axes.set_title(type(schedule).__name__, fontsize=11)
    figure.supxlabel("updates so far", fontsize=11)
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    files.append(File.generated(config, "schedules.png", content=image.getvalue()))
