"""A benchmark's result as a table, a plot, or a Weights & Biases run."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from specgui.bench.runs import IN_TURN, SHARED, SPECULATIVE, TARGET, UNSHARED

Result = dict[str, Any]


def print_result(result: Result) -> None:
    console, modes = Console(markup=False, highlight=False, emoji=False), result["modes"]
    console.print(f"{result['model']} ({result['backend']}), draft: {result['draft'] or 'none'}", soft_wrap=True)
    rows = {
        "First token, s": "{time_to_first_token:.2f}",
        "Tokens/s": "{tokens_per_second:.1f} ± {spread:.1f}",
        "Whole time, s": "{seconds:.1f}",
        "Peak KV slots": "{peak_slots}",
        "Peak memory, GB": "{gigabytes:.2f}",
    }
    if SPECULATIVE in modes:
        rows |= {
            "Prompt tokens/s": "{prompt_tokens_per_second:.0f}",
            "Tokens a pass": "{tokens_per_pass:.2f}",
            "Bandwidth, GB/s": "{rate:.1f}",
        }
    table = Table("", *modes)
    shown = [m | {"gigabytes": m["peak_memory"] / 1e9, "rate": m["bytes_per_second"] / 1e9} for m in modes.values()]
    for label, layout in rows.items():
        table.add_row(label, *map(layout.format_map, shown))
    console.print(table)
    for line in _speculation_verdict(result) if SPECULATIVE in modes else _sharing_verdict(modes):
        console.print(line, soft_wrap=True)


def _ratio(modes: Result, key: str, top: str, bottom: str) -> str:
    return f"{modes[top][key] / modes[bottom][key]:.2f}x" if modes[bottom][key] else "unknown"


def _speculation_verdict(result: Result) -> list[str]:
    lengths = result["modes"][SPECULATIVE]["accepted_lengths"]
    speed_up = _ratio(result["modes"], "tokens_per_second", SPECULATIVE, TARGET)
    most = max(lengths.values(), default=1)
    same = "The replies were the same." if result["same_replies"] else "The replies DIFFERED."
    return [
        "Guesses accepted in a pass:",
        *(f"{length:>4} {'#' * round(40 * count / most)} {count}" for length, count in lengths.items()),
        f"Speculation: {speed_up} the target's own speed. {same}",
    ]


def _sharing_verdict(modes: Result) -> list[str]:
    return [
        f"Sharing finished {_ratio(modes, 'seconds', IN_TURN, SHARED)} as soon as one at a time, "
        f"in {_ratio(modes, 'peak_slots', SHARED, IN_TURN)} the slots of one request.",
        f"It decoded {_ratio(modes, 'tokens_per_second', SHARED, UNSHARED)} as fast as a batch with unshared caches.",
    ]


def draw_plot(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    modes, figure = result["modes"], Figure(figsize=(9, 3.5), layout="constrained")
    speed, lengths = figure.subplots(1, 2)
    speed.bar(list(modes), [m["tokens_per_second"] for m in modes.values()], yerr=[m["spread"] for m in modes.values()])
    speed.set(ylabel="tokens a second")
    counts = next(iter(modes.values()))["accepted_lengths"]
    lengths.bar(list(counts), list(counts.values()))
    lengths.set(xlabel="guesses accepted in a pass", ylabel="passes")
    figure.suptitle(result["model"], parse_math=False)
    figure.savefig(path, format=path.suffix[1:].lower() or "png")


def log_to_wandb(result: Result, project: str) -> None:
    import wandb

    figures = {
        f"{mode}/{name}": value
        for mode, summary in result["modes"].items()
        for name, value in summary.items()
        if not isinstance(value, dict)
    }
    with wandb.init(project=project, config={key: value for key, value in result.items() if key != "modes"}) as run:
        run.log(figures)
