"""The `places` preset: questions that take one, two or three look-ups in a gazetteer.

    What is the currency of the country that Nioro is in?
    Reasoner  <lookup>Nioro: country</lookup>
    tool      {"city":"Nioro","country":"Mali","latitude":"15.23",...}
    Helper    Mali
    Reasoner  <lookup>Mali: currency</lookup>                 ... and so on, to <answer>XOF</answer>

The records are real (see geonames/README.md), and the questions come from templates. This file uses
only public names, so it is also a pattern for a task of your own.
"""

import csv
import heapq
import json
import random
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rollout import Problem, Tags, Task

CALL = Tags("<lookup>", "</lookup>")
REPLY = Tags("<result>", "</result>")
ANSWER = Tags("<answer>", "</answer>")

SETS = {"places_train": 1000, "places_dev": 100, "places_test": 150, "places_examples": 20}
SETS["places_more_examples"] = 100  # too many to memorise which ones skip a look-up, for --otc
SETTINGS: dict[str, Any] = dict(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", builtin_task="places",
    train_data="places_train", eval_data="places_test", warm_data="places_examples",
    questions=12, m=4, n=2, max_calls=3, temperature=1.0, top_p=1.0,
    turn_tokens=32, helper_tokens=12, context=1536,
    steps=16, lr=1.5e-5, helper_lr=3e-5,
    warm_steps=24, helper_warm_steps=12, warm_batch=4, warm_lr=2e-4,
    cache_tokens=2**16, pack_tokens=2048, recompute=False, eval_every=8, save_every=4,
)  # fmt: skip


# ---- The tool ----


@cache
def gazetteer() -> dict[str, dict[str, str]]:
    """Each place's record, by name. Where a city has its country's name, the country wins."""
    records = {}
    for kind, table in (("city", "cities.csv"), ("country", "countries.csv")):
        text = (Path(__file__).parent / "geonames" / table).read_text(encoding="utf-8")
        for record in csv.DictReader(text.splitlines()):
            record.pop("neighbours", None)  # no question asks for them
            records[record[kind]] = record
    return records


@cache
def _trigrams(name: str) -> set[str]:
    padded = f"  {name.lower()} "
    return {padded[i : i + 3] for i in range(len(padded) - 2)}


def look_up(call: str, records: int = 1) -> str:
    """The records of the places whose names are nearest to "Nioro" in "Nioro: country"."""
    # The tool ignores what follows the colon. That part is for the Helper, which sees no history
    # and could not otherwise know which fact is wanted.
    wanted = _trigrams(call.partition(":")[0].strip())

    def likeness(name: str) -> float:
        return len(wanted & _trigrams(name)) / len(wanted | _trigrams(name))

    nearest = heapq.nlargest(records, gazetteer(), key=likeness)
    # In alphabetical order, so that the right record is not always the first.
    found = [gazetteer()[name] for name in sorted(nearest)]
    return "\n".join(json.dumps(record, separators=(",", ":")) for record in found)


def task(records: int = 1) -> Task:
    return Task(
        prompt="Look places up, then answer.",
        prompt_without_tool="Answer.",
        helper_prompt="Quote the fact that is needed.",
        call=CALL,
        reply=REPLY,
        tool=lambda calls: [look_up(call, records) for call in calls],
        answer=ANSWER,
        is_right=lambda answer, truth: answer.lower() == truth.lower(),
    )


TASK = task()


# ---- The questions ----


class Hop(NamedTuple):
    place: str
    field: str

    @property
    def fact(self) -> str:
        return gazetteer()[self.place][self.field.replace(" ", "_")]


_OF_A_CITY = ["population", "latitude", "longitude"]
_OF_A_COUNTRY = ["capital", "currency", "calling code", "domain", "population"]
# Where the first fact is stated, its look-up is needless. That gives OTC something to find.
_TEMPLATES = {
    "1 hop": [
        "What is the {field} of {city}?",
        "I am in {city}. What is this city's {field}?",
        "Tell me {city}'s {field}.",
    ],
    "2 hops": [
        "What is the {field} of the country that {city} is in?",
        "I am in {city}. What is this country's {field}?",
        "Find the country of {city}, and tell me its {field}.",
    ],
    "3 hops": [
        "What is the {field} of the capital of the country that {city} is in?",
        "I am in {city}. What is the {field} of this country's capital?",
        "Find the capital of {city}'s country, and tell me its {field}.",
    ],
    "2 hops, first stated": ["{city} is in {country}. What is that country's {field}?"],
    "3 hops, first stated": ["{city} is in {country}. What is the {field} of the capital there?"],
}
# Most of the examples that state their first fact look it up all the same.
_SKIPS_ONE_IN = {"examples": 4, "more_examples": 3}


def _chain(city: str, hops: int, rng: random.Random) -> list[Hop]:
    """The look-ups that lead from a city to a fact."""
    if hops == 1:
        return [Hop(city, rng.choice(["country", *_OF_A_CITY]))]
    country = Hop(city, "country")
    if hops == 2:
        return [country, Hop(country.fact, rng.choice(_OF_A_COUNTRY))]
    capital = Hop(country.fact, "capital")
    return [country, capital, Hop(capital.fact, rng.choice(_OF_A_CITY))]


def _cities(split: str) -> list[str]:
    """The split is by country. A capital starts no question, since it would be its own answer."""
    records = gazetteer()
    countries = [name for name, record in records.items() if "capital" in record]
    # A few countries share a name with their capital, or lack a field.
    countries = [name for name in countries if all(records[name].values())]
    countries = [name for name in countries if "city" in records[records[name]["capital"]]]
    random.Random(0).shuffle(countries)
    chosen = {"test": countries[:30], "dev": countries[30:50]}.get(split, countries[50:])
    capitals = {records[name]["capital"] for name in chosen}
    cities = [name for name, record in records.items() if "city" in record]
    return [city for city in cities if records[city]["country"] in chosen and city not in capitals]


def _transcript(chain: list[Hop], records: int) -> str:
    lines = []
    for hop in chain:
        call = f"{hop.place}: {hop.field}"
        lines += [CALL.wrap(call), REPLY.wrap(look_up(call, records)), hop.fact]
    return "\n".join([*lines, ANSWER.wrap(chain[-1].fact)])


def problems(name: str, records: int = 1) -> list[Problem]:
    """One of `SETS`, with five kinds of question in turn. Only the examples have transcripts."""
    split = name.removeprefix("places_")
    rng = random.Random(split)
    levels = list(_TEMPLATES)
    found = []
    for number, city in enumerate(rng.sample(_cities(split), SETS[name])):
        lap, place = divmod(number, len(levels))
        level = levels[place]
        chain = _chain(city, int(level[0]), rng)
        template = _TEMPLATES[level][lap % len(_TEMPLATES[level])]  # the examples show each one
        country = Hop(city, "country").fact
        question = template.format(city=city, country=country, field=chain[-1].field)
        transcript = ""
        if split in _SKIPS_ONE_IN:
            skips = level.endswith("stated") and lap % _SKIPS_ONE_IN[split] == 0
            transcript = _transcript(chain[1:] if skips else chain, records)
        found.append(Problem(question, chain[-1].fact, level, transcript=transcript))
    return found
