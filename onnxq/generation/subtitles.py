"""A transcript's segments as a SubRip (SRT) or WebVTT file."""

import html
import re
from collections.abc import Iterable, Mapping
from typing import Any

FORMATS = ("srt", "vtt")
_BREAKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # a blank line would end the cue
# SRT has no escapes, so what players would take for a tag or a time is broken by a space.
_SRT_MARKUP = re.compile(r"<(?=[/a-zA-Z])|\{(?=\\)|--(?=>)")


def subtitles(segments: Iterable[Mapping[str, Any]], format: str) -> str:
    is_srt = format == "srt"
    blocks = [] if is_srt else ["WEBVTT"]
    for number, segment in enumerate(segments, 1):
        text = _BREAKS.sub(" ", segment["text"])
        text = _SRT_MARKUP.sub(r"\g<0> ", text) if is_srt else html.escape(text, quote=False)
        start = round(segment["start"] * 1000)
        end = max(round(segment["end"] * 1000), start + 1)  # a cue must last
        times = " --> ".join(_clock(time, "," if is_srt else ".") for time in (start, end))
        blocks.append(f"{number}\n{times}\n{text}" if is_srt else f"{times}\n{text}")
    return "".join(f"{block}\n\n" for block in blocks)


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, thousandths = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{thousandths:03}"
