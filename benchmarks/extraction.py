#!/usr/bin/env python3
"""Times speculation against plain decoding on pulling JSON out of short texts, with the default model and draft."""

import json
from typing import Any

import specgui
from specgui.events import Stats

TEXT, NUMBER, WHOLE, FLAG = ({"type": kind} for kind in ("string", "number", "integer", "boolean"))


def record(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def several(**fields: Any) -> dict[str, Any]:
    return {"type": "array", "items": record(**fields)}


# Model-written.
CASES = (
    (
        "Marisol Quintero, 41, runs the night shift at Harbour Street Bakery in Leeds. Write to her at mq@example.org.",
        record(name=TEXT, age=WHOLE, employer=TEXT, city=TEXT, email=TEXT),
    ),
    (
        "Order 7731 went out on 3 March: two oak shelves at 45.50 each, one brass lamp at 89, and six hooks at 2.25.",
        record(order_number=WHOLE, shipped_on=TEXT, items=several(product=TEXT, quantity=WHOLE, unit_price=NUMBER)),
    ),
    (
        "The kettle boils quickly and looks lovely, but the lid rattles and the cord is too short. Three stars.",
        record(
            product=TEXT,
            stars=WHOLE,
            sentiment={"enum": ["positive", "mixed", "negative"]},
            pros={"type": "array", "items": TEXT},
            cons={"type": "array", "items": TEXT},
        ),
    ),
    (
        "Let's move the budget review to Thursday at 14:30 in the Cedar room. Priya and Tom must come; Jun may skip.",
        record(title=TEXT, day=TEXT, start_time=TEXT, room=TEXT, attendees=several(name=TEXT, is_required=FLAG)),
    ),
    (
        "Flight NZ289 leaves Auckland at 23:15 and lands in Shanghai at 06:40, about 12 hours later. Bags are extra.",
        record(
            flight_number=TEXT,
            departure=record(city=TEXT, time=TEXT),
            arrival=record(city=TEXT, time=TEXT),
            duration_hours=NUMBER,
        ),
    ),
    (
        "Since Monday's update, exporting a report as PDF crashes the app on Windows 11. It blocks our finance team.",
        record(summary=TEXT, platform=TEXT, severity={"enum": ["low", "medium", "high"]}, affected_users=TEXT),
    ),
)


def extract(generator: specgui.Generator, text: str, schema: dict[str, Any], speculation: str) -> tuple[str, Stats]:
    messages = [{"role": "user", "content": f"Extract the facts from this text as JSON.\n\n{text}"}]
    values = {"response_format": schema, "speculation": speculation, "temperature": 0, "max_tokens": 256}
    *events, end = generator.chat(messages, specgui.Settings.parse(values | {"cache_prompt": False}))
    assert isinstance(end, specgui.Finished)
    return "".join(event.text for event in events if isinstance(event, specgui.Text)), end.stats


def decoding_seconds(runs: list[Stats]) -> float:
    return sum((run.completion_tokens - 1) / run.tokens_per_second for run in runs)


def main() -> None:
    runs: dict[str, list[Stats]] = {"auto": [], "off": []}
    with specgui.load() as generator:
        extract(generator, "Three goats graze on the hill.", record(animal=TEXT, count=WHOLE), "auto")  # to warm up
        for text, schema in CASES:
            replies = {mode: extract(generator, text, schema, mode) for mode in runs}
            assert replies["auto"][0] == replies["off"][0], "replies differed"
            json.loads(replies["auto"][0])
            for mode, (_, stats) in replies.items():
                runs[mode].append(stats)
    fast, plain = (sum(run.completion_tokens - 1 for run in each) / decoding_seconds(each) for each in runs.values())
    share = sum(run.grammar_seconds for run in runs["auto"]) / decoding_seconds(runs["auto"])
    print(f"Extracting JSON, with speculation and without: {fast:.1f} and {plain:.1f} tokens/s, {fast / plain:.2f}×")
    print(f"The grammar's share of that time, with speculation: {share:.1%}")


if __name__ == "__main__":
    main()
