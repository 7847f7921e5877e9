"""qnn-llama doctor: whether a host and a phone are ready."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from qnn_llama.cli.commands.run import Serial
from qnn_llama.cli.output import AsJson, print_json
from qnn_llama.errors import UsageError

Sdk = Annotated[
    Path | None,
    typer.Option(envvar="QNN_LLAMA_SDK", help="A QAIRT SDK, to use in place of Qualcomm's Maven package."),
]


def doctor(
    error: Annotated[int | None, typer.Argument(help="A QNN error number to explain, such as 14001.")] = None,
    serial: Serial = None,
    sdk: Sdk = None,
    as_json: AsJson = False,
) -> None:
    """Check the host, adb, the phone and the SDK, or explain an error number."""
    from qnn_llama.runner.remote.qnn_errors import ERRORS, explain
    from qnn_llama.targets.adb.doctor import examine

    known = ", ".join(map(str, ERRORS))
    if error is not None:
        if error not in ERRORS:
            raise UsageError(f"There is no advice on QNN error {error}, only on {known}.")
        if as_json:
            print_json({"error": error, "advice": explain(error)})
        else:
            print(explain(error))
        return
    findings = examine(serial, sdk)
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
        return
    for finding in findings:
        print(f"{'ok' if finding.ok else 'MISSING':8}{finding.subject:6} {finding.detail}")
    print(
        "\nExport and the htp engine need only the host; the adb engine needs the other four.\n"
        f"`qnn-llama doctor NUMBER` explains QNN's errors {known}."
    )
