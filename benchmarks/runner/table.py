"""Measurements and verdicts as text."""

from runner.targets import GIB, extra_start_up_s, finished, speed_up

HEADINGS = ("case", "variant", "ms a step", "median", "speed-up", "extra start-up", "peak memory")


def aligned(rows):
    """Two columns of names, then figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def measurements(records):
    rows = [_row(record, finished(records, record["case"], "plain")) for record in records]
    causes = [one_line(record) for record in records if record["status"] != "ok"]
    return "\n".join([aligned([HEADINGS, *rows]), *([""] if causes else []), *causes])


def verdicts(judged):
    return aligned(
        [("met" if v.met else "MISSED", v.subject, v.measured, v.target) for v in judged]
    )


def one_line(record):
    subject = f"{record['case']}, {record['variant']}"
    if record["status"] != "ok":
        return f"{subject}: {record['status']}: {record['cause']}"
    line = f"{subject}: {record['mean_ms']:.2f} ms a step, {record['wall_s']:.0f} s in all"
    if "regions" in record:
        line += f"; replayed {replayed(record['regions'])}"
    return line


def replayed(regions):
    counts = [f"{r['name']} {r['replayed']}/{r['calls']}" for r in regions if r["replayed"]]
    return ", ".join(counts) or "nothing"


def _row(record, plain):
    names = (record["case"], record["variant"])
    if record["status"] != "ok":
        return (*names, record["status"], "", "", "", "")
    compared = plain is not None and record is not plain
    peak = record["peak_reserved_bytes"]
    return (
        *names,
        f"{record['mean_ms']:.2f}",
        f"{record['median_ms']:.2f}",
        f"{speed_up(record, plain):.2f}x" if compared else "",
        f"{extra_start_up_s(record, plain):.1f} s" if compared else "",
        "" if peak is None else f"{peak / GIB:.2f} GiB",
    )
