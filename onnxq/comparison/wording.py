"""A comparison's figures in words, for the terminal and the page alike."""

from typing import Any, NamedTuple

from onnxq.terminal import size_text

Result = dict[str, Any]

_SAMPLES = {
    "text": "text window",
    "inputs": "given sample",
    "images": "image",
    "audio": "clip",
    "random": "random sample",
}
_POOLINGS = {"mean": "the mean", "cls": "the first token", "last": "the last token"}


class Figure(NamedTuple):
    label: str
    value: str
    meaning: str = ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _example(result: Result) -> str:
    if result["task"] == "vision-language model":
        return "made-up prompt" if result["data"] == "random" else "prompt"
    if result["data"] == "text":
        return "pair" if result["task"] == "reranker" else "text"
    return {"inputs": "given example"}.get(result["data"], _SAMPLES[result["data"]])


def data_text(result: Result) -> str:
    text = _counted(result["samples"], _SAMPLES[result["data"]])
    if result["examples"] is not None:
        text = _counted(result["examples"], _example(result))
    if result["predictions"] and result["predictions"] != result["examples"]:
        text += f" ({result['predictions']:,} predictions)"
    if result["cache"]:
        text += f", in steps through its {result['cache']} cache"
    if result["task"]:
        text += f", as {'an' if result['task'][0] == 'e' else 'a'} {result['task']}"
    return text


def headline(result: Result) -> list[Figure]:
    """What the model's users would notice comes first. Raw errors appear if nothing else fits."""
    # A transcript recovers from a wrong word, but free text goes its own way from there.
    parts = (
        (_embedder, _texts, _choices)
        if result["data"] == "audio"
        else (_embedder, _choices, _texts)
    )
    figures = [figure for part in parts for figure in part(result)]
    if result["kl"] is not None:
        figures.insert(len(figures) if result["task"] else 0, _kl(result))
    if result["perplexity"] is not None:
        change = f"{result['reference_perplexity']:.2f} to {result['perplexity']:.2f}"
        figures.append(Figure("Perplexity", change))
    if not leads_with_task(result):
        figures.append(Figure("Cosine", f"{result['cosine']:.6f}"))
        error = f"{result['relative_error']:.2%} (largest {result['max_error']:.4g})"
        figures.append(Figure("Error", error))
    sizes = filter(None, (result["reference_bytes"], result["candidate_bytes"]))
    return [*figures, Figure("Size", " to ".join(map(size_text, sizes)))]


def leads_with_task(result: Result) -> bool:
    fitting = ("pooled_cosine", "top1_agreement", "rank_correlation")
    return bool(result["task"]) and any(result[key] is not None for key in fitting)


def _kl(result: Result) -> Figure:
    return Figure("KL", f"{result['kl']:.4g} nats")


def _embedder(result: Result) -> list[Figure]:
    figures = []
    if result["pooled_cosine"] is not None:
        vector = result["task_output"]
        if result["pooling"]:
            vector = f"{_POOLINGS[result['pooling']]} of {vector}"
        meaning = f"on average, and {result['worst_pooled_cosine']:.4f} at worst ({vector})"
        figures.append(Figure("Pooled cosine", f"{result['pooled_cosine']:.4f}", meaning))
    if result["neighbour_overlap"] is not None:
        meaning = f"of each {_example(result)}'s {result['neighbours']} nearest others"
        figures.append(Figure("Same neighbours", f"{result['neighbour_overlap']:.1%}", meaning))
    return figures


def _texts(result: Result) -> list[Figure]:
    if result["same_text"] is None:
        return []
    figures = []
    if result["transcripts"]:
        rates = result["reference_transcript_error_rate"], result["transcript_error_rate"]
        against = f"against {_counted(result['transcripts'], 'transcript')}"
        figures.append(Figure("Word error rate", "{:.1%} to {:.1%}".format(*rates), against))
    changed = "from the reference's text"
    if result["data"] != "audio":
        changed += "; one other token changes all that follows"
    return [
        *figures,
        Figure("Same text", f"{result['same_text']:.1%}", f"of {_example(result)}s, word for word"),
        Figure("Words changed", f"{result['word_error_rate']:.1%}", changed),
    ]


def _choices(result: Result) -> list[Figure]:
    agree, order = "", ""
    if result["queries"]:
        agree = f"of queries ({result['queries']:,}) keep their best passage"
        order = "of each query's passages, on average"
    elif result["task"] == "reranker":
        agree, order = "of pairs stay relevant, or stay not", "of all the pairs' scores"
    elif result["task"] == "classifier":
        agree = f"of {_example(result)}s keep their class"
        order = f"of the {_example(result)}s by each class's score, on average"
    elif result["task"]:
        agree = "of tokens, each after the reference's text so far"
    figures = []
    if result["top1_agreement"] is not None:
        figures.append(Figure("Top-1 agreement", f"{result['top1_agreement']:.1%}", agree))
    if result["rank_correlation"] is not None:
        figures.append(Figure("Rank correlation", f"{result['rank_correlation']:.4f}", order))
    return figures


def output_rows(result: Result) -> list[tuple[str, ...]]:
    return [
        (name, f"{o['cosine']:.6f}", f"{o['relative_error']:.2%}", f"{o['max_error']:.4g}")
        for name, o in result["outputs"].items()
    ]
