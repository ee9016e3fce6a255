"""Seeded damage to one file of a run folder."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.fuzz.mutation import damage_json


def damage(draw, file):
    """Says what it did."""
    structured = {".json": _json, ".parquet": _parquet}.get(file.suffix)
    if structured and draw.random() < 0.75:
        return structured(draw, file)
    data = file.read_bytes()
    cut = draw.randrange(len(data))
    how, damaged = draw.choice(
        [
            ("emptied", b""),
            ("cut short", data[:cut]),
            ("zeroed in part", data[:cut] + bytes(64) + data[cut + 64 :]),
            ("overwritten", draw.randbytes(200)),
            ("removed", None),
            ("made a folder", None),
        ]
    )
    file.unlink()
    if damaged is not None:
        file.write_bytes(damaged)
    elif how == "made a folder":
        file.mkdir()
    return how


def _json(draw, file):
    before = json.loads(file.read_text())
    after = damage_json(draw, before)
    file.write_text(json.dumps(after))
    return _difference(before, after)


def _difference(before, after, path=""):
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict) and len(after) >= max(1, len(before) - 1):
        for key in before:
            if key not in after:
                return f"{path}.{key} dropped"
            if before[key] != after[key]:
                return _difference(before[key], after[key], f"{path}.{key}")
    return f"{path} = {str(after)[:60]}"


def _parquet(draw, file):
    table = pq.read_table(file)
    index, rows = draw.randrange(table.num_columns), table.num_rows
    name, kind = table.column_names[index], table.schema.types[index]
    how, damaged = draw.choice(
        [
            ("no rows", table.slice(0, 0)),
            ("one row", table.slice(0, 1)),
            (f"{name} dropped", table.remove_column(index)),
            (f"{name} null", table.set_column(index, name, pa.nulls(rows, kind))),
            (f"{name} text", table.set_column(index, name, pa.array(["a"] * rows))),
            (f"{name} negative", table.set_column(index, name, pa.array([-7] * rows))),
            (f"{name} infinite", table.set_column(index, name, pa.array([float("inf")] * rows))),
        ]
    )
    pq.write_table(damaged, file)
    return how
