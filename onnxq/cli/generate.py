"""`onnxq generate`."""

from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from onnxq.cli import replies
from onnxq.cli.options import Json
from onnxq.errors import InputError
from onnxq.terminal import print_json


@replies.with_shared_options
def command(
    model: replies.Model,
    prompt: Annotated[str | None, Argument(metavar="PROMPT")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Many prompts, as lines or JSONL. Prints JSONL.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Run together.  [default: 16 prompts, 4 recordings]")
    ] = None,
    audio: Annotated[
        Path | None, Option(metavar="FILE|DIR", help="Speech to transcribe, in place of PROMPT.")
    ] = None,
    language: Annotated[
        str | None, Option(metavar="CODE", help="That of --audio.  [default: as heard]")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="transcribe|translate", help="Whisper translates into English.")
    ] = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Time each phrase of a short recording too.")
    ] = False,
    subtitles: Annotated[
        str | None, Option(metavar="srt|vtt", help="Write subtitles in place of bare text.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="PATH", help="The transcript's file, or a folder for all."
        ),
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Stream a model's answer to text, images or speech. Greedy unless told to sample."""
    from onnxq.data.prompt_files import PromptFile
    from onnxq.generation import each_result, generate
    from onnxq.generation.transcript_files import TranscriptFiles

    messages, options = replies.parsed(options)
    if prompts and (audio or prompt is not None or messages is not None):
        raise InputError("--prompts takes the place of PROMPT, --messages and --audio")
    if output and not audio:
        raise InputError("--output goes with --audio")
    files = TranscriptFiles(audio, output, subtitles) if audio and output else None
    subtitles = files.subtitles if files else subtitles
    options |= {
        "language": language,
        "task": task,
        "timestamps": timestamps,
        "subtitles": subtitles,
    }

    if prompts or (audio and audio.is_dir() and prompt is None and messages is None):
        many = PromptFile(prompts) if prompts else None
        recordings = files.recordings if files else audio
        results = each_result(model, many, audio=recordings, batch_size=batch_size, **options)
        _print_many(map(files.write, results) if files else results, as_one_object=json)
        return

    if batch_size is not None:
        raise InputError("--batch-size goes with --prompts, or a folder of recordings")
    if options["logprobs"] and not json:
        raise InputError("--logprobs goes with --json or --prompts")
    if messages is not None and prompt is not None:
        messages.append({"role": "user", "content": prompt})
    streams = not json and (files or not subtitles)
    on_text = replies.show if streams else None
    result = generate(
        model, prompt if messages is None else messages, audio=audio, on_text=on_text, **options
    )
    if files:
        files.write({"audio": str(audio)} | result)
    if json:
        print_json(result)
    elif streams:
        replies.finish(result)
    else:
        replies.show(result["subtitles"])
        replies.tell_figures(result)


def _print_many(results: Iterable[dict[str, Any]], *, as_one_object: bool) -> None:
    """A line of JSON for each as it comes, or one object at the end. Exits 2 if any failed."""
    failed = False

    def watched() -> Iterator[dict[str, Any]]:
        nonlocal failed
        for result in results:
            failed |= "error" in result
            yield result

    if as_one_object:
        print_json({"results": list(watched())})
    else:
        for number, result in enumerate(watched(), 1):
            print(dumps({"number": number} | result), flush=True)
    if failed:
        raise typer.Exit(2)
