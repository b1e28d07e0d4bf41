"""One piece, in a process of its own.

usage: python -m tools.bench.gpu.piece MODULE:FUNCTION JOB_AS_JSON REPORT_FILE
"""

import json
import pkgutil
import sys
from pathlib import Path

from areal_bus.system.devices import use_expandable_segments
from tools.bench.gpu.job import Job, Report

if __name__ == "__main__":
    function, job, report = sys.argv[1:]
    if function.startswith("tools.bench.gpu.trainer:"):
        use_expandable_segments()  # as the trainer role does, before torch is imported
    pkgutil.resolve_name(function)(Job(*json.loads(job)), Report(Path(report)))
