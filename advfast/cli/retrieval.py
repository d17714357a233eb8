"""`advfast retrieval ...`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from advfast.errors import InputError

app = typer.Typer(help="Retrieval: its metrics, models and attacks.", no_args_is_help=True)


@app.command("map")
def map_command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="One .mat or .npz of codes and labels, or four .npy, .mat or text files: "
            "query codes, database codes, query labels, database labels.",
        ),
    ],
    k: Annotated[
        int | None, typer.Option("--k", "-k", help="The cutoff. Default: the whole ranking.")
    ] = None,
    convention: Annotated[
        str, typer.Option(help="What the cutoff means: deephash, hashnet, all-relevant or dcmh.")
    ] = "deephash",
    packed: Annotated[
        bool, typer.Option("--packed", help="Codes are bytes, or one integer each.")
    ] = False,
    bits: Annotated[int | None, typer.Option(help="The length of packed codes.")] = None,
    threshold: Annotated[
        float | None, typer.Option(help="A bit is set above this value. Default: 0.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score saved codes: MAP, its tie-averaged value and chance."""
    from advfast.data.saved_codes import read_saved_codes
    from advfast.retrieval import HammingIndex, chance_map
    from advfast.retrieval.precision import Convention

    options: dict[str, Any] = {"k": k, "convention": convention.lower()}
    meaning = str(Convention(k, "index", convention.lower()))
    results: dict[str, dict[str, float]] = {}
    tasks = read_saved_codes(files, packed)
    for task, (queries, database, query_labels, labels) in tasks.items():
        try:
            index = HammingIndex(database, packed, labels=labels, bits=bits, threshold=threshold)
            results[task] = {
                "queries": len(queries) if queries.ndim else 0,
                "database": len(index),
                "bits": index.bits,
                "map": index.mean_average_precision(queries, query_labels, **options),
                "tie_averaged": index.mean_average_precision(queries, query_labels, ties="average"),
                "chance": chance_map(query_labels, labels),
            }
        except InputError as error:
            message = str(error).replace("packed=True", "--packed").replace("the index ", "")
            raise InputError(message.replace("a threshold", "--threshold")) from None

    if as_json:
        print(json.dumps({**options, "meaning": meaning, "results": results}, indent=2))
        return
    for task, row in results.items():
        print(
            f"{task}: {row['queries']:,} queries, {row['database']:,} items, {row['bits']} bits\n"
            f"  MAP           {row['map']:.6f}  {meaning}\n"
            f"  tie-averaged  {row['tie_averaged']:.6f}  whole ranking\n"
            f"  chance        {row['chance']:.6f}  whole ranking"
        )
