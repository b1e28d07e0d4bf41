"""Modelled speed and memory of the recipes' trainers on an H100. It needs no GPU.

python -m tools.bench.h100_model [RECIPE ...] [--set KEY=VALUE ...] [--tree OTHER_CHECKOUT] [--json]
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.bench.h100_model.recipes import RECIPES

_COLUMNS = (
    "Recipe | Micro-batch | Training, s | Proximal pass, s | Of peak | Without that pass | Peak, GB | "
    "Reserved, GB | Estimate of `check`, GB | Training's time"
)
_HEADING = f"Modelled, not measured: one micro-batch on one H100.\n\n| {_COLUMNS} |\n{'|---' * 10}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings of the config")
    parser.add_argument("--tree", help="a checkout with the same modules, to model instead of this one")
    parser.add_argument("--json", action="store_true", help="a line for each recipe, instead of a table")
    options = parser.parse_args()
    if unknown := set(options.recipes) - set(RECIPES):
        parser.error(f"no recipe is called {', '.join(sorted(unknown))}")
    if options.tree:
        sys.path.insert(0, options.tree)
    # Only now, so that they come from that tree.
    from areal_bus import load_config
    from areal_bus.observe.logs import configure_logs
    from tools.bench.h100_model.dry_run import model_trainer

    configure_logs()
    if not options.json:
        print(_HEADING)
    for name in options.recipes or RECIPES:
        shape, ranks, workloads = RECIPES[name]
        recipe = Path(options.tree, "configs", f"{name}.yaml") if options.tree else name
        config = load_config(recipe, ["output=unused", f"train.ranks={ranks}", *options.set])
        result = {"recipe": name, "modelled": True} | model_trainer(config, shape, workloads)
        print(json.dumps(result) if options.json else "\n".join(_rows(result)), flush=True)


def _rows(result: dict[str, Any]) -> Iterator[str]:
    for workload in result["workloads"]:
        sizes = workload["peak_bytes"], result["reserved_bytes"], result["estimated_bytes"]
        cells = [
            result["recipe"],
            workload["micro_batch"],
            *(f"{workload[key]:.3f}" for key in ("train_s", "proximal_s")),
            *(f"{workload[key]:.1%}" for key in ("share_of_peak", "share_of_peak_without_proximal")),
            *(f"{size / 1e9:.1f}" if size else "" for size in sizes),
            "; ".join(f"{kind} {share:.0%}" for kind, share in workload["profile"].items() if share > 0.005),
        ]
        yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
