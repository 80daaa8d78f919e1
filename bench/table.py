"""pytest-benchmark's results as one Markdown table."""

COLUMNS = (
    "work", "ours", "literal", "best stock form", "ratio", "target", "default allocator",
    "peak MB, ours / stock", "ours / floor", "beside",
)  # fmt: skip


def duration(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.4g} ms"


def ratio(result):
    return f"{result['seconds'][result['best']] / result['seconds']['ours']:.1f}×"


def row(result, default_allocator):
    seconds, best = result["seconds"], result["best"]
    cells = (
        result["name"],
        duration(seconds["ours"]),
        duration(seconds["literal"]),
        f"{duration(seconds[best])} ({best})",
        f"**{ratio(result)}**",
        result["target"] or "",
        ratio(default_allocator) if default_allocator else "",
        " / ".join(f"{peak / 1e6:.1f}" for peak in result["peak"].values()),
        f"{seconds['ours'] / result['floor']:.1f}",
        "; ".join(f"{form}: {duration(seconds[form])}" for form in result["beside"]),
    )
    return f"| {' | '.join(cells)} |"


def markdown(results, under_default_allocator):
    by_name = {result["name"]: result for result in under_default_allocator}
    header = [f"| {' | '.join(COLUMNS)} |", "|" + " --- |" * len(COLUMNS)]
    return "\n".join([*header, *(row(result, by_name.get(result["name"])) for result in results)])
