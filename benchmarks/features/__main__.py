"""Run the feature benchmarks, each in a process of its own, and print or store their figures."""

import argparse
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from benchmarks import features
from benchmarks.features import Figure, measure
from benchmarks.page import FEATURES_PAGE, store


def table(title: str, figures: list[Figure], *, targets: bool) -> str:
    rows = [["What", "Measured", "Target"], ["---", "---:", "---"]]
    for figure in figures:
        value = f"{figure.value:,.0f}" if figure.value >= 100 else f"{round(figure.value, 4):.3g}"
        verdict = figure.target + ("" if figure.met else ", **missed**")
        rows.append([figure.what, f"{value} {figure.unit}", verdict])
    lines = (f"| {' | '.join(row if targets else row[:-1])} |" for row in rows)
    return "\n".join([f"## {title.rstrip('.')}", "", *lines])


def main() -> None:
    known = [m.name for m in pkgutil.iter_modules(features.__path__) if not m.name.startswith("_")]
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--quick", action="store_true", help="small sizes, to check that they run")
    how.add_argument("--write", action="store_true", help="update benchmarks/features/README.md")
    options = parser.parse_args()
    if unknown := sorted({*options.names} - {*known}):
        parser.error(f"there is no benchmark {unknown[0]}. There are: {', '.join(known)}")
    for name in options.names or known:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            title, figures = pool.submit(measure, name, options.quick).result()
        print(table(title, figures, targets=True), end="\n\n", flush=True)
        if options.write:
            store(FEATURES_PAGE, name, table(title, figures, targets=False))


if __name__ == "__main__":
    main()
