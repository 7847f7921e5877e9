"""How commands print the quality that export or adapt measured."""

from typing import Any

from qnn_llama.cli.output import quality_line
from qnn_llama.evaluation.quality.verdict import WHICH_TO_BELIEVE, retrieval_line


def quality_lines(facts: dict[str, Any]) -> dict[str, str]:
    if facts.get("retrieval"):
        lines = {"Quality": f"{retrieval_line(facts['retrieval'])} on general text"}
        return lines | {
            "On your data": retrieval_line(facts["own_retrieval"]) if facts["own_retrieval"] else ""
        }
    general, own = facts["quality"], facts["own_quality"]
    if not general:
        return {"Quality": "not measured: run qnn-llama eval"}
    lines = {"Quality": f"{quality_line(general)} on general text"}
    if own:
        lines |= {"On your data": quality_line(own), "Which to believe": WHICH_TO_BELIEVE}
    return lines
