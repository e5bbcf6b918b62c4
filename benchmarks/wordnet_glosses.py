"""Write WordNet's glosses as a corpus in JSON Lines. Needs Debian's package wordnet-base.

python benchmarks/wordnet_glosses.py glosses.jsonl
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")


def read_glosses(directory: Path) -> Iterator[str]:
    """Yield each synset's definition and examples."""
    for part in PARTS_OF_SPEECH:
        with (directory / f"data.{part}").open(encoding="utf-8") as lines:
            # The licence at the top of each file is indented.
            yield from (line.partition("|")[2].strip() for line in lines if line[0] != " ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"))
    arguments = parser.parse_args()
    if not (arguments.wordnet / "data.noun").is_file():
        parser.error(f"no WordNet in {arguments.wordnet}: apt-get install wordnet-base")
    rows = [json.dumps({"text": gloss}) + "\n" for gloss in read_glosses(arguments.wordnet)]
    arguments.output.expanduser().write_text("".join(rows), encoding="utf-8")
    print(f"Wrote {len(rows):,} glosses to {arguments.output}")


if __name__ == "__main__":
    main()
