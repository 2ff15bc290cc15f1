"""The task of examples/search.py, with 8 sentences a search, for agents that were trained on 2.

    msarl eval RUN --task scripts/long_search.py --out RUN-long
"""

import runpy
from pathlib import Path

search = runpy.run_path(str(Path(__file__).parents[1] / "examples/search.py"))
index = search["BM25"](search["sentences_in"](search["load_articles"]()))
TASK = search["search_task"](index.search, sentences=8)
