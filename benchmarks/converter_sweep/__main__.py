"""Run the sweep, and write the results and the tables of docs/gguf-architectures.md.

It needs `source .ci/oracles`, and the program that build_quantize.sh builds.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from benchmarks.converter_sweep.cases import cases
from benchmarks.converter_sweep.forks import preload
from benchmarks.converter_sweep.report import PAGE, RESULTS, read_results, with_results, write_results
from benchmarks.converter_sweep.trial import Oracle, trial


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="keeps checkpoints and upstream's digests; empty it if they change")
    parser.add_argument("only", nargs="?", default="", help="a regular expression for classes, such as 'Qwen.*'")
    parser.add_argument("--quantize", type=Path, default=Path(".oracles/llama-quantize"), help="llama-quantize")
    parser.add_argument("--results", type=Path, default=RESULTS, help="another file, which leaves the page as it is")
    flags = parser.parse_args()
    oracle = Oracle(Path(os.environ["LLAMA_CPP_CONVERTER"]), flags.quantize.absolute())
    preload()
    for case in cases(oracle.converter):
        if re.fullmatch(flags.only or ".*", case):
            outcome = trial(case, oracle, flags.work.absolute() / case)
            print(case, outcome.verdict, outcome.detail, flush=True)
            write_results(flags.results, read_results(flags.results) | {case: outcome})
    results = read_results(flags.results)
    if flags.results == RESULTS:
        PAGE.write_text(with_results(PAGE.read_text(), results))
    return any(outcome.verdict in ("different", "refused") for outcome in results.values())


if __name__ == "__main__":
    sys.exit(main())
